"""The engines and the judges are gone through while other threads may add to them."""

from otel_infer._util.threads import WeakMembers


class Member:
    pass


def test_one_can_be_added_or_die_while_they_are_gone_through():
    members, alive = WeakMembers(), [Member() for _ in range(3)]
    for member in (*alive, alive[0]):
        members.add(member)
    del member
    each = iter(members)
    assert next(each) is alive[0]
    members.add(late := Member())
    del alive[1]
    assert list(each) == [alive[1]]
    assert list(members) == [*alive, late]
