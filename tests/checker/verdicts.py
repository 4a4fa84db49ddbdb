from streamschool import check


def checked(rank, world_size, program, *args):
    return check(program, *args)


def assert_found(report, program):
    """One finding, of the case's kind, on the two lines that the case marks."""
    assert [finding.kind for finding in report.findings] == [program.kind], report
    marks = [source.text.rpartition("# ")[2] for source in report.findings[0].sources]
    assert marks in (["first", "second"], ["either", "either"]), report


def assert_silent(report):
    assert not report.findings, report
    assert any(not op.lane.is_host for op in report.ops()), "nothing was recorded"
