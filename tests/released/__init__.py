"""What has been released, driven as a user's program would.

These import nothing private, and allow for additions. A change that needs one of them edited
breaks a user's program.
"""
