"""The CPU's parallel scheduler, as generated code: each thread takes chunks of every step, with no Python between.

    void run(Step *steps, int64 count, int64 *counters, void (*give_way)(void))
    struct Step { kernel *function; int64 pieces; int64 pieces_at_a_time; int64 *arguments; }

Each step has two counters, 64 bytes apart and zero at the start: pieces taken and pieces finished. A thread
goes on once all of a step's pieces are finished, whoever did them. So nobody waits for a thread that is slow
to wake, and one that comes after the end finds nothing to do. A long wait calls `give_way`.
"""

from tensorkiln.backends.code import Source
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm.printer import ATTRIBUTES


def scheduler(isa: InstructionSet, convention: str) -> Source:
    """It is called, and calls `give_way`, by that convention of LLVM's. Kernels always have the default one."""
    # On most Arm cores `yield` takes no time at all, where a barrier takes about as long as x86's `pause`.
    pause, declared, given = ("x86.sse2.pause", "", "") if isa.is_x86 else ("aarch64.isb", "i32", "i32 15")
    return Source(f"""
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.{pause}({declared})

define {convention} void @kernel(ptr %steps, i64 %count, ptr %counters, ptr %give_way) {ATTRIBUTES} {{
entry:
  br label %step
step:
  %number = phi i64 [0, %entry], [%following, %wait]
  %following = add i64 %number, 1
  %any = icmp slt i64 %number, %count
  br i1 %any, label %open, label %end
open:
  %function.at = getelementptr [4 x i64], ptr %steps, i64 %number, i64 0
  %pieces.at = getelementptr [4 x i64], ptr %steps, i64 %number, i64 1
  %share.at = getelementptr [4 x i64], ptr %steps, i64 %number, i64 2
  %arguments.at = getelementptr [4 x i64], ptr %steps, i64 %number, i64 3
  %function = load ptr, ptr %function.at
  %pieces = load i64, ptr %pieces.at
  %share = load i64, ptr %share.at
  %arguments = load ptr, ptr %arguments.at
  %taken = getelementptr [16 x i64], ptr %counters, i64 %number, i64 0
  %finished = getelementptr [16 x i64], ptr %counters, i64 %number, i64 8
  br label %take
take:
  %first = atomicrmw add ptr %taken, i64 %share monotonic
  %got = icmp slt i64 %first, %pieces
  br i1 %got, label %work, label %wait
work:
  %wanted = add i64 %first, %share
  %last = call i64 @llvm.smin.i64(i64 %wanted, i64 %pieces)
  call void %function(ptr %arguments, i64 %first, i64 %last)
  %done = sub i64 %last, %first
  atomicrmw add ptr %finished, i64 %done release
  br label %take
wait:
  %spins = phi i64 [0, %take], [%more_spins, %spin], [0, %yield]
  %so_far = load atomic i64, ptr %finished acquire, align 8
  %complete = icmp eq i64 %so_far, %pieces
  br i1 %complete, label %step, label %spin
spin:
  call void @llvm.{pause}({given})
  %more_spins = add i64 %spins, 1
  %patient = icmp slt i64 %more_spins, 200
  br i1 %patient, label %wait, label %yield
yield:
  call {convention} void %give_way()
  br label %wait
end:
  ret void
}}
""")
