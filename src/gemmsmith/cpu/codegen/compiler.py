"""All that is asked of LLVM. Only a kernel that is not on disk needs this module."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial

import llvmlite.binding as llvm

from gemmsmith import forks
from gemmsmith.cpu.codegen import lowering
from gemmsmith.cpu.codegen.linking import Linked
from gemmsmith.cpu.target import Target
from gemmsmith.tracer import tracing

Body = Callable[[], None]

# LLVM's context is not thread-safe, and a child must not inherit it in the middle of a change.
_using_llvm = forks.exclusive


def object_file(body: Body, entry: str, target: Target) -> bytes:
    with _using_llvm(), _machine(target) as machine:
        with _optimised(body, entry, target, machine) as module:
            return machine.emit_object(module)


def assembly(body: Body, entry: str, target: Target) -> str:
    with _using_llvm(), _machine(target) as machine:
        with _optimised(body, entry, target, machine) as module:
            return machine.emit_assembly(module)


def link(object_file: bytes, entry: str, target: Target) -> Linked:
    with _using_llvm():
        _require_executable_memory()
        # Code reaches its constants by 32-bit offsets. llvmlite's memory manager keeps the two in
        # one mapping, where LLVM's own may leave them gigabytes apart and then abort.
        _initialise()
        empty, machine = llvm.parse_assembly(""), llvm.Target.from_triple(target.triple)
        engine = llvm.create_mcjit_compiler(empty, machine.create_target_machine(), use_lmm=True)
        engine.remove_module(empty)  # Compiling it would take longer than all the rest.
        empty.close()
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        return Linked(engine.get_function_address(entry), partial(_unload, engine))


def _require_executable_memory() -> None:
    """LLVM ignores the system's refusal, and the first call would crash."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise OSError(
            error.errno,
            f"this process cannot have executable memory ({os.strerror(error.errno or 0)}), which "
            "kernels compiled at run time need; lift the policy that denies it, such as systemd's "
            "MemoryDenyWriteExecute or SELinux's deny_execmem",
        ) from None


def _optimised(
    body: Body, entry: str, target: Target, machine: llvm.TargetMachine
) -> llvm.ModuleRef:
    with tracing(entry, lowering.dialect(target)) as function:
        body()
    # A context of its own frees the module's types and constants with it.
    module = llvm.parse_assembly(lowering.lower(function, target), llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()

    with (
        llvm.create_pipeline_tuning_options(speed_level=2) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        _passes().run(module, builder)
    return module


@cache  # llvmlite never frees a pass manager, so all kernels share one.
def _passes() -> llvm.ModulePassManager:
    """Kernels arrive vectorised and unrolled, so a few passes do all that -O2 would, and sooner."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_unroll_pass()
    return passes


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    # LLVM's loader makes no stubs for Mach-O, and a branch cannot reach the C library.
    model = "large" if target.system == "macos" else "small"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.baseline, features=target.feature_string, opt=2, reloc="pic", codemodel=model
    )


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _unload(engine: llvm.ExecutionEngine) -> None:
    with _using_llvm():
        engine.close()
