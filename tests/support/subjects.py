"""One small model on each runtime, with a job named `culprit` in its middle."""

import itertools

import otel_infer as oi
from benchmarks.plants import spin
from support.models import need_onnx, save_model
from support.needs import need_module

WIDTH, LAYERS = 512, 24


class Subject:
    """The next run does `within` in the culprit, and `before` ahead of its jobs."""

    within = before = None

    def do(self, place):
        if work := getattr(self, place):
            setattr(self, place, None)
            work()

    def during_the_next_run(self, work):
        self.within = work

    def slow_the_job(self, seconds):
        self.within = lambda: spin(seconds)


class OwnSubject(Subject):
    def __init__(self, telemetry, folder):
        self._np, self._telemetry = need_module("numpy", "NumPy"), telemetry
        self._jobs = [oi.Job("culprit" if n == 3 else f"layer{n}") for n in range(LAYERS)]

    def call(self, rows=16):
        values = self._np.ones((rows, WIDTH))
        with self._telemetry.run("m", input_shapes={"x": values.shape}) as run:
            self.do("before")
            for job in self._jobs:
                run.begin(job)
                if job.name == "culprit":
                    self.do("within")
                self._np.cos(values, values)
                run.end(job)


class TorchSubject(Subject):
    def __init__(self, telemetry, folder):
        self._torch = torch = need_module("torch", "PyTorch")
        subject = self

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.culprit = torch.nn.Identity()
                self.layers = torch.nn.Sequential(
                    *(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
                )

            def forward(self, x):
                subject.do("before")
                return self.layers(self.culprit(x))

        self._model = Model().eval()
        self._model.culprit.register_forward_hook(lambda *_: self.do("within"))
        telemetry.instrument(self._model, name="m")

    def compile(self):
        self._model.layers.compile(backend="aot_eager", dynamic=False)

    def call(self, rows=16):
        threads, values = self._torch.get_num_threads(), self._torch.ones(rows, WIDTH)
        self._torch.set_num_threads(1)
        with self._torch.no_grad():
            self._model(x=values)
        self._torch.set_num_threads(threads)


class OnnxSubject(Subject):
    """Its culprit is a NonMaxSuppression, whose time depends on an input's value."""

    def __init__(self, telemetry, folder):
        from otel_infer._tools.cli.demo_service import add_suppression
        from support.sessions import open_session

        onnx, self._np = need_onnx(), need_module("numpy", "NumPy")
        names = ["x", *(f"t{n}" for n in range(LAYERS))]
        nodes = [
            onnx.helper.make_node("MatMul", [a, "w"], [b], b) for a, b in itertools.pairwise(names)
        ]
        inputs = {"x": ("FLOAT", ["n", WIDTH])}
        outputs = {names[-1]: ("FLOAT", ["n", WIDTH])}
        model = onnx.load(path := save_model(folder / "m.onnx", nodes, inputs, outputs))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(self._np.eye(WIDTH, dtype="f"), "w")
        )
        add_suppression(model.graph)
        model.graph.node[-1].name = "culprit"
        onnx.save(model, path)
        self._session = telemetry.instrument(open_session(path, threads=1))
        self._most, self._telemetry = 1, telemetry

    def slow_the_job(self, seconds):
        self._most = 10**6

    def during_the_next_run(self, work):
        """As near as Python can come to that."""
        self._telemetry.add_observer(observer := oi.ExecutionObserver())
        observer.on_run_begin = lambda run: (self._telemetry.remove_observer(observer), work())

    def call(self, rows=16):
        most, self._most = self._np.array([self._most]), 1
        self._session.run(None, {"x": self._np.ones((rows, WIDTH), "f"), "most": most})
