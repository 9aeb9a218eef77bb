"""Tercel as a contender, through its Python package. The session that is checked is the one that is timed."""

from argparse import Namespace
from functools import partial

import numpy as np

import tercel
from bench.cases import Arrays, Case
from bench.rows import GenerationRow, ModelRow, Row
from bench.studies import generation
from bench.studies.endurance import open_session
from bench.subject import NATIVE, TUNED, judge, verdict
from bench.timing import Call, Contender, Result, generating


def _facts(binding: tercel.IOBinding) -> Result:
    plan = binding.report("plan")
    return {"kernels": plan["kernel_count"], "device": plan["device"]}


def _generation(session: tercel.InferenceSession, row: GenerationRow, case: Case) -> Contender:
    generator = generation.Generator(session, row.tokens)
    list(generator.tokens())
    session.settle()
    errors = [value for key, value in generation.check(generator, case.model).items() if key.startswith("error")]

    def profile() -> Result:
        for tensor in generator.cache:
            tensor.set_length(row.tokens - 1)
        return generator.binding.report("profile")

    contender = generating(generator.tokens, row.tokens)
    contender.facts = _facts(generator.binding) | {"check": verdict(float(np.max(errors)), row.precision)}
    contender.profile = profile
    return contender


def shapes_of(inputs: Arrays) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, array.shape))}" for name, array in inputs.items())


def settled(session: tercel.InferenceSession, inputs: Arrays, provider: str) -> tuple[tercel.IOBinding, Call]:
    """Binds the tensors on the device, and runs until nothing is left to compile."""
    binding = session.io_binding(outputs="device")
    for name, array in inputs.items():
        binding.bind_ortvalue_input(name, session.to_device(array))
    for port in session.get_outputs():
        binding.bind_output(port.name, provider)
    call = partial(session.run_with_iobinding, binding)
    call()
    session.settle()
    call()
    return binding, call


def prepare(settings: Namespace, row: Row, case: Case, column: str, precision: str) -> Contender:
    target = settings.target[0] if column == TUNED else column
    options: Result = {"precision": precision}
    options |= {"target": target} if target != NATIVE else {}
    options |= {"tune": settings.tune} if column == TUNED else {}
    if isinstance(row, GenerationRow):
        return _generation(open_session(settings, case.model, **options), row, case)
    inputs = dict(np.load(case.inputs))
    session = open_session(settings, case.model, shapes=shapes_of(inputs), **options)
    binding, call = settled(session, inputs, settings.provider)
    outputs = dict(zip((port.name for port in session.get_outputs()), binding.copy_outputs_to_cpu(), strict=True))
    check = judge(outputs, np.load(case.expected), precision, partial=not isinstance(row, ModelRow))
    return Contender([call], _facts(binding) | {"check": check}, profile=partial(binding.report, "profile"))
