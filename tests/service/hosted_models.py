"""Warms a model in this process, and answers requests as a worker's thread would."""

import jax
import numpy as np

import shapebuckets as sb
from shapebuckets.hosting import warming_up
from shapebuckets_service import Model
from shapebuckets_service.worker.hosting.failures import as_refusal
from shapebuckets_service.worker.hosting.hosted import HostedModel
from shapebuckets_service.worker.hosting.results import joined
from shapebuckets_service.worker.settings import Settings


class Ready:
    def __init__(self, function, max_batch=1, **changes):
        jax.clear_caches()
        usual = {"example": {"x": np.ones(5, "f4")}, "dims": {"x": "n"}, "max_sizes": {"n": 40}}
        model = Model("m", function, **usual | changes)
        self.model = HostedModel(model, Settings(max_batch=max_batch))
        with warming_up():
            self.model.warm_up(lambda _: None, lambda *_: None)

    def __call__(self, parameters=None, **inputs):
        """The output, or the status of the refusal."""
        results = []
        try:
            self.model.run([self.model.arguments(inputs, parameters or {})], results.extend)
        except Exception as error:
            return int(as_refusal("m", error, inputs).status)
        return (joined(results) if self.model.streams else results[0]).outputs["output"]

    def answers(self, requests):
        """No compile is let through, whatever the worker itself would allow."""
        with sb.no_compiles(all_threads=True):
            return [self(**each) for each in requests]
