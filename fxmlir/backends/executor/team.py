"""Keeps a call's threads in one OpenMP region from one kernel to the next.

Opening and closing a region takes system calls, as do OpenMP's barriers. A decoding step has
hundreds of each, around kernels of a few microseconds. So the first kernel that wants threads
starts a *team*. That lasts until the call ends, or reaches an op that has regions of its own:

    the calling thread                      each other thread
    post the kernel, and count it     ->    wait for the count to change
    do its own share                        do its own share
    wait for all to arrive            <-    arrive

The threads are torch's own. One that has waited for long gives its core away.
"""

from fxmlir.backends.executor.words import (
    Word,
    Words,
    call,
    choose,
    differs,
    routine,
    routine_address,
    status_of,
    unless,
    when,
    while_,
)
from fxmlir.backends.interface import TEAM_BARRIER, TEAM_SIZE, TEAM_STATUS
from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.lanes import Lanes

# The words of a team, after those that kernels read. A size of 0 means that it has not started.
_POSTED, _KERNEL, _BLOCK, _OPENMP = range(TEAM_BARRIER + 1, TEAM_BARRIER + 5)
_ARRIVED = 24  # in a cache line of its own
WORDS = 40
# The positions of `host.OPENMP`'s functions in a launch's table.
_START, _END, _THREAD_NUMBER, _THREAD_COUNT = range(4)
_SPINS = 1 << 10  # tens of microseconds
_YIELDS = 1 << 13  # a few milliseconds
_NAP = 100  # microseconds


def _wait_for(count: Words, least: Word) -> None:
    tries = Words.zeros(1)
    with while_(lambda: count.acquire() < least):
        tries[0] += 1
        control.pause()
        with control.only_if(tries[0] > _SPINS):
            call("sched_yield")
        with control.only_if(tries[0] > _YIELDS):
            call("usleep", _NAP)


def _arrive(team: Words) -> Lanes:
    """Returns what the count of arrivals will be when all the threads have come this far."""
    size = team[TEAM_SIZE]
    return (Words(team.at(_ARRIVED)).increment() / size + 1) * size


@routine
def barrier(team: Words) -> Word:
    _wait_for(Words(team.at(_ARRIVED)), _arrive(team))
    return 0


@routine
def serve(team: Words) -> Word:
    """What OpenMP runs on each thread but the caller's. A kernel of 0 ends it."""
    thread = status_of(Words(team[_OPENMP])[_THREAD_NUMBER])
    done = Words.zeros(1)
    kernel = Words.zeros(1)
    kernel[0] = 1
    with while_(lambda: differs(kernel[0], 0)):
        done[0] += 1
        _wait_for(Words(team.at(_POSTED)), done[0])
        kernel[0] = team[_KERNEL]
        with when(kernel[0]):
            call(kernel[0], team[_BLOCK], team.address, thread)
            _arrive(team)
    return 0


def _post(team: Words, kernel: Word, block: Word) -> None:
    team[_KERNEL] = kernel
    team[_BLOCK] = block
    Words(team.at(_POSTED)).increment()


def run_alone(kernel: Lanes, block: Lanes, data: Lanes) -> Lanes:
    """A launch with no data of its own gets a team of one."""
    team = Words.zeros(TEAM_BARRIER + 1)
    team[TEAM_SIZE] = 1
    return call(kernel, block, choose(differs(data, 0), data, team.address), 0)


def run(team: Words, openmp: Words, threads: Lanes, kernel: Lanes, block: Lanes) -> Lanes:
    """Calls a kernel on every thread, and gives its status."""
    with unless(team[TEAM_SIZE]):
        team[_POSTED] = team[_ARRIVED] = 0
        team[_OPENMP] = openmp.address
        team[TEAM_BARRIER] = routine_address(barrier)
        call(openmp[_START], routine_address(serve), team.address, threads)
        team[TEAM_SIZE] = status_of(openmp[_THREAD_COUNT])
    _post(team, kernel, block)
    call(kernel, block, team.address, 0)
    call(team[TEAM_BARRIER], team.address)
    return team[TEAM_STATUS]


@routine
def dismiss(team: Words) -> Word:
    """Ends the region, if one is open."""
    with when(team[TEAM_SIZE]):
        _post(team, 0, 0)
        call(Words(team[_OPENMP])[_END])
        team[TEAM_SIZE] = 0
    return 0
