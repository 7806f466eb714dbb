import logging

from imoe.compat.report import Report


def test_a_long_warm_up_is_reported_but_left_to_the_solver_to_log(caplog):
    report = Report(warnings=['Something else.'])
    report.check_warmup('short', 10, 10)
    report.check_warmup('long', 11, 10)
    assert 'long: the warm-up of 11 updates outlasts the run of 10' in str(report)
    assert 'short' not in str(report)
    with caplog.at_level(logging.WARNING, 'imoe'):
        report.warn()
    assert caplog.messages == ['Something else.']
