"""Steps that make a worker hard to stop."""

import multiprocessing
import os
import re
import signal
import subprocess
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import trio

import trio_durable as durable

from .flows import effect

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
FORK = multiprocessing.get_context("fork")


@durable.function
def leave_a_pool() -> str:
    with FORK.Pool(1) as pool:
        pool.apply_async(time.sleep, (600,))
    return "left"


def terminate_forks():
    statuses = []
    for _ in range(5):  # Each is signalled the moment that it exists.
        child = FORK.Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join()
        statuses.append(child.exitcode)
    return statuses


@durable.function
def terminate_in_thread() -> list[int]:
    return terminate_forks()


@durable.function
async def terminate_on_loop() -> list[int]:
    return terminate_forks()


@durable.function
def signals_of_a_fork() -> bool:
    if not (pid := os.fork()):
        usual = signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
        os._exit(0 if usual and signal.set_wakeup_fd(-1) == -1 else 1)
    return os.waitpid(pid, 0)[1] == 0


def sleep_for_long():
    effect("began")
    time.sleep(600)


@durable.function
def wait_on_threads() -> None:
    with ThreadPoolExecutor() as pool:
        pool.submit(sleep_for_long).result()


@durable.function
def wait_on_processes() -> None:
    with ProcessPoolExecutor(1, FORK) as pool:
        pool.submit(sleep_for_long).result()


@durable.function
async def block_the_loop() -> None:
    sleep_for_long()


@durable.function
def hold_the_gil() -> None:
    effect("began")
    re.match("(a+)+b", "a" * 100)


PROGRAM = ["sh", "-c", 'echo $$ began >> "$EFFECTS"; exec sleep 600']


@durable.function
async def program_on_loop() -> None:
    await trio.run_process(PROGRAM)


@durable.function
def program_in_thread() -> None:
    subprocess.run(PROGRAM, check=True)


@durable.function
def program_with_own_error() -> None:
    if subprocess.run(PROGRAM).returncode:
        raise RuntimeError("the conversion failed")


functions = [each for each in list(globals().values()) if isinstance(each, durable.Function)]
