"""From files to answers: importers, analysis and reports."""
