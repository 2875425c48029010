from glm_ray.admission.controller import Controller
from glm_ray.messages import Capacity, Grant, Hello, Limits, Load, PeerLost, Refusal, ReplicaReport, Reserve, Unreserve
from glm_ray.settings import AdmissionSettings


class Admission:
    """Pools of 10 pages of 10 tokens."""

    def __init__(self, *replicas, max_num_seqs=8, **settings):
        self.now_s, self.sent = 0.0, []
        self.controller = Controller(("prefill", "decode"), lambda _, sent: self.sent.append(sent), lambda: self.now_s)
        self.controller.settings = AdmissionSettings(**settings)
        for name in replicas or ("prefill", "decode"):
            limits = Limits(10, 10, 100, 50, max_num_seqs)
            self.tell(ReplicaReport(name, name.rstrip("12"), name, [1], limits, Load()), name)

    def tell(self, message, sender="ingress"):
        self.sent.clear()
        self.controller.handle(sender, message)
        return list(self.sent)

    def reserved(self):
        return [replica["kv_tokens_reserved"] for replica in self.controller.status()["replicas"]]


def granted(messages):
    return [message.request_id for message in messages if isinstance(message, Grant)]


def test_prefill_reserves_the_prompt_and_decode_the_output_too():
    admission = Admission()
    assert admission.tell(Reserve("a", 21, 30)) == [Grant("a", {"prefill": "prefill", "decode": "decode"})]
    assert admission.reserved() == [30, 60]
    admission.tell(Unreserve("a", only_prefill=True))
    assert admission.reserved() == [0, 60]
    admission.tell(Unreserve("a"))
    assert admission.reserved() == [0, 0]


def test_one_token_needs_no_decode_replica():
    assert Admission().tell(Reserve("a", 5, 1)) == [Grant("a", {"prefill": "prefill"})]


def test_what_does_not_fit_waits_and_small_requests_do_not_overtake_it():
    admission = Admission()
    admission.tell(Reserve("first", 50, 10))
    assert admission.tell(Reserve("long", 80, 10)) + admission.tell(Reserve("short", 1, 2)) == []
    assert admission.reserved() == [50, 60]
    assert granted(admission.tell(Unreserve("first"))) == ["long", "short"]


def test_slots_are_counted_as_well_as_pages():
    admission = Admission(max_num_seqs=2)
    assert [granted(admission.tell(Reserve(name, 1, 2))) for name in "abc"] == [["a"], ["b"], []]


def test_the_emptier_replica_is_chosen():
    admission = Admission("prefill", "decode1", "decode2")
    chosen = [
        admission.tell(Reserve(name, 1, size))[0].addresses["decode"] for name, size in (("a", 50), ("b", 5), ("c", 5))
    ]
    assert chosen == ["decode1", "decode2", "decode2"]


def test_the_queue_is_bounded_in_length_and_in_time():
    admission = Admission(max_queued_requests=1, max_queue_seconds=5)
    admission.tell(Reserve("running", 90, 10))
    admission.tell(Reserve("queued", 5, 5))
    [refusal] = admission.tell(Reserve("one too many", 5, 5))
    assert refusal.status == 429 and "max_queued_requests" in refusal.reason
    for admission.now_s in (4.9, 5.1):
        assert admission.controller.status()["queued"] == 1
        admission.controller.expire()
    refusal = admission.sent[-1]
    assert (refusal.request_id, refusal.status) == ("queued", 503) and "max_queue_seconds" in refusal.reason


def test_what_could_never_fit_is_refused_at_once():
    [refusal] = Admission().tell(Reserve("a", 99, 2))
    assert refusal.status == 400


def test_losing_a_pools_last_replica_answers_the_queue_and_tells_the_ingress():
    admission = Admission()
    assert admission.tell(Hello()) == [Capacity(100)]
    admission.tell(Reserve("running", 90, 10))
    admission.tell(Reserve("queued", 5, 5))
    capacity, refusal = admission.tell(PeerLost(), "decode")
    assert capacity == Capacity(None)
    assert isinstance(refusal, Refusal) and (refusal.request_id, refusal.status) == ("queued", 503)
