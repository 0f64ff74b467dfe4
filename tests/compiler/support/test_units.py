import pytest

from compiler.support.units import byte_size, duration, figure


@pytest.mark.parametrize(
    ("formatter", "value", "text"),
    [
        (figure, 0.012345, "0.0123"),
        (figure, 99.97, "100"),
        (figure, 12345.6, "12,346"),
        (duration, 0.0, "0 us"),
        (duration, 1e-12, "0 us"),
        (duration, 0.04567, "45.7 us"),
        (duration, 0.9996, "1 ms"),
        (duration, 4e6, "4,000 s"),
        (byte_size, 999, "999 B"),
        (byte_size, 1000, "0.977 KB"),
        (byte_size, 3 << 20, "3 MB"),
        (byte_size, 2 << 40, "2,048 GB"),
    ],
)
def test_a_measurement_is_short_and_has_no_exponent(formatter, value, text):
    assert formatter(value) == text
