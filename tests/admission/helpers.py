"""Admission's controller, with a clock and replicas' reports that a test controls."""

from glm_ray.admission.controller import Controller
from glm_ray.api.stream import TokenStream
from glm_ray.config.settings import AdmissionSettings
from glm_ray.ipc.admission import Grant, Limits, Load, ReplicaReport
from glm_ray.ipc.requests import Request


class Admission:
    """By default its pools have 10 pages of 10 tokens."""

    def __init__(self, *replicas, max_num_seqs=8, limits=None, **settings):
        self.now_s, self.sent, self.limits = 0.0, [], limits or Limits(10, 10, 100, 50, max_num_seqs)
        self.controller = Controller(("prefill", "decode"), lambda _, sent: self.sent.append(sent), lambda: self.now_s)
        self.controller.settings = AdmissionSettings(**settings)
        for name in replicas or ("prefill", "decode"):
            self.report(name)

    def report(self, name, draining=False, **load):
        return self.tell(ReplicaReport(name, name.rstrip("12"), name, [1], self.limits, Load(**load), draining), name)

    def wait_until(self, now_s):
        self.now_s = now_s
        self.sent.clear()
        self.controller.tick()
        return list(self.sent)

    def tell(self, message, sender="ingress"):
        self.sent.clear()
        self.controller.handle(sender, message)
        return list(self.sent)

    def reserved(self):
        return [replica["kv_tokens_reserved"] for replica in self.controller.status()["replicas"]]


def granted(messages):
    return [message.request_id for message in messages if isinstance(message, Grant)]


def reserve_for(name, prompt, max_tokens=1, **fields):
    return TokenStream(Request(name, prompt, max_tokens, **fields)).reservation
