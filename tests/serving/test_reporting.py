"""An attachment's counters."""

from warmpipe.serving.stats import Reporter


def test_a_counter_is_a_number_even_if_it_is_the_first_to_rise():
    reporter = Reporter()
    reporter.add(eager_calls=True, checks=False)
    assert (repr(reporter.stats.eager_calls), repr(reporter.stats.checks)) == ("1", "0")
