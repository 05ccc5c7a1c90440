from harness_protocol import Secrets
from harness_protocol.transport import ChildWarnings, Notices

SKIPPED = "skipped output of prog that is not a message"


class Child:
    def __init__(self, **options):
        self.running, self.secrets = [], Secrets()
        self.warnings = ChildWarnings("prog", self.secrets, lambda: self.running, **options)

    def begin(self):
        """Start an attempt, and return the list that its notices go to."""
        heard = []
        self.running.append(Notices(lambda notice: heard.append(notice.message)))
        self.warnings.deliver()
        return heard

    def prints(self, *lines):
        for line in lines:
            self.warnings.on_noise(line)


def test_noise_between_attempts_goes_to_the_next_one_alone():
    child = Child()
    child.prints(b"banner", b"more")
    first, second = child.begin(), child.begin()
    assert (first, second) == ([f"{SKIPPED}: 'banner'"], [])


def test_an_attempt_hears_of_noise_once_or_once_for_each_line():
    once, each = Child(), Child(each_line=True)
    heard = once.begin(), each.begin()
    for child in (once, each):
        child.prints(b"a", b"b", b"a")
    assert heard == ([f"{SKIPPED}: 'a'"], [f"{SKIPPED}: 'a'", f"{SKIPPED}: 'b'"])


def test_a_line_that_may_be_about_another_session_is_not_quoted():
    child = Child()
    first, second = child.begin(), child.begin()
    child.prints(b"the user asked about a divorce")
    assert first == second == [SKIPPED]


def test_a_secret_is_masked_before_the_quote_is_cut():
    child = Child()
    child.secrets.add(key := "sk-" + "k" * 40)
    heard = child.begin()
    child.prints(b"x" * 180 + key.encode() + b"y" * 500)
    assert heard == [f"{SKIPPED}: '{'x' * 180}[redacted]{'y' * 10}'"]


def test_a_banner_does_not_hide_a_later_warning():
    child = Child()
    child.prints(b"banner")
    child.warnings.warn("refused a request")
    assert child.begin() == ["refused a request"]
