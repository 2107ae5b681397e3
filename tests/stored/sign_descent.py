"""The optimizer that outside.py registers. It reads a setting that test_extending.py adds."""

from jobs.train.optim.base import ShardedOptimizer


class SignDescent(ShardedOptimizer):
    moment_names = ()

    def apply(self, gradients, step, decay, divisor):
        for name, gradient in gradients.items():
            self.parameters[name].to_local().sub_(gradient.sign(), alpha=self.settings.stride)
