"""The executor's own functions: `execute`, and what programs need besides torch's C interface.

Each Python function here writes one of them. A parameter that is declared as `Words` is an address.
A *handle* is a tensor as that interface takes it. A routine gives 0 if the program can go on.
"""

from fxmlir import torch_internals
from fxmlir.backends.executor import team
from fxmlir.backends.executor.words import (
    Word,
    Words,
    call,
    choose,
    copy,
    counting_to,
    differs,
    external,
    routine,
    status_of,
    unless,
    when,
)
from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.lanes import Lanes
from fxmlir.dialects.core.dtypes import F64

# The first words of a frame. Its handles lie before it, the first at -1.
CODE, INSTRUCTIONS, HANDLES, RESULTS, LENGTH, OPERANDS, THREAD, TEAM = range(8)
HEADER = TEAM + team.WORDS
ARGUMENTS = 7  # of each instruction, after its function
INSTRUCTION_WORDS = 2 + ARGUMENTS  # the last is the offset of its ranges in the frame, or 0
RANGES = 2  # the most that the profiler shows around one instruction
WORDS, DOUBLES = 6, 2  # that `with_doubles` passes
# The first words of a tensor's description. Its sizes and then its strides follow.
DTYPE, RANK, ITEM_BYTES, REACH, IS_EXACT = range(5)
SIZES = IS_EXACT + 1
STOP = 1 << 16  # a status that no kernel gives
CONFIG_WORDS = 7  # of a CUlaunchConfig
CONFIG_STREAM = 4


def _start_ranges(names: Words, ranges: Words) -> None:
    for depth in range(RANGES):
        with when(names[depth]):
            call("aoti_record_function_start", names[depth], 0, 0, 0, ranges.at(depth))


def _end_ranges(ranges: Words) -> None:
    for depth in reversed(range(RANGES)):
        with when(ranges[depth]):
            call("aoti_record_function_end", ranges[depth])
            ranges[depth] = 0


def _follow(frame: Words, outcome: Words) -> None:
    """Runs instructions until one fails. `outcome` gets the position and status of the last."""
    is_profiling = call(torch_internals.IS_PROFILING) & 0xFF
    ranges = Words.zeros(RANGES)
    with counting_to(frame[INSTRUCTIONS]) as position, unless(outcome[1]):
        instruction = Words(frame[CODE] + position * (8 * INSTRUCTION_WORDS))
        values = []
        for operand in instruction.first(1 + ARGUMENTS):
            cell = Words(frame.address + (operand & -2))
            values.append(choose(differs(operand & 1, 0), cell.address, cell[0]))
        outcome[0] = position
        names = instruction[INSTRUCTION_WORDS - 1] * is_profiling
        with when(names):
            _start_ranges(Words(frame.address + names), ranges)
        outcome[1] = status_of(*values)
        with when(names):
            _end_ranges(ranges)


def _first_handles(frame: Words, count: Lanes, kind: str) -> Lanes:
    """As a Python `List` or `Tuple`, of tensors and Nones."""
    tensors = call(f"Py{kind}_New", count)
    with counting_to(count) as index:
        handle = frame[index * -1 - 1]
        with when(handle):
            call(f"Py{kind}_SetItem", tensors, index, call(torch_internals.WRAP_TENSOR, handle))
        with unless(handle):
            call("Py_IncRef", external("_Py_NoneStruct"))
            call(f"Py{kind}_SetItem", tensors, index, external("_Py_NoneStruct"))
    return tensors


@routine
def execute(frame_bytes: Lanes, operands: Lanes) -> Word:
    """Runs a program in a copy of its frame, which is a Python `bytes`, on a list of tensors.

    It gives a tuple of the results. If an instruction failed, it gives a list instead: that one's
    position, its status, and a list with a tensor or None for each handle.
    """
    template = Words(call("PyBytes_AsString", frame_bytes))
    handles = template[HANDLES]
    outcome = Words.zeros(2)
    answer = Words.zeros(1)
    memory = call("calloc", handles + template[LENGTH], 8)
    with unless(memory):
        call("PyErr_NoMemory")
    with when(memory):
        frame = Words(memory + handles * 8)
        copy(frame.address, template.address, template[LENGTH])
        frame[OPERANDS] = operands
        _follow(frame, outcome)
        team.dismiss(Words(frame.at(TEAM)))
        with when(frame[THREAD]):
            call("PyEval_RestoreThread", frame[THREAD])
        with unless(call("PyErr_Occurred")):
            with unless(outcome[1]):
                answer[0] = _first_handles(frame, frame[RESULTS], "Tuple")
            with when(outcome[1]):
                items = [call("PyLong_FromLong", n) for n in outcome.first(2)]
                items.append(_first_handles(frame, handles, "List"))
                answer[0] = call("PyList_New", len(items))
                for position, item in enumerate(items):
                    call("PyList_SetItem", answer[0], position, item)
        with counting_to(handles) as index:
            release(Words(memory + index * 8))
        call("free", memory)
    return answer[0]


@routine
def borrow(handle: Words, operands: Lanes, position: Lanes) -> Word:
    """The handle inside an operand, which is valid while the list holds that."""
    handle[0] = call("PyList_GetItem", operands, position) + torch_internals.handle_offset()
    return 0


@routine
def drop(operands: Lanes, position: Lanes) -> Word:
    call("Py_IncRef", external("_Py_NoneStruct"))
    return call("PyList_SetItem", operands, position, external("_Py_NoneStruct"))


@routine
def release_gil(thread: Words) -> Word:
    thread[0] = call("PyEval_SaveThread")
    return 0


@routine
def call_python(argument: Lanes, function: Lanes) -> Word:
    """A function of an integer that gives a status. What it raises, `execute` raises."""
    status = Words.on_stack(1)
    state = call("PyGILState_Ensure")
    number = call("PyLong_FromLong", argument)
    result = call("PyObject_CallOneArg", function, number)
    status[0] = STOP
    with when(result):
        status[0] = call("PyLong_AsLong", result)
        call("Py_DecRef", result)
    call("Py_DecRef", number)
    call("PyGILState_Release", state)
    return status[0]


@routine
def add(total: Words, a: Lanes, b: Lanes) -> Word:
    total[0] = a + b
    return 0


@routine
def move(target: Words, source: Words) -> Word:
    target[0] = source[0]
    source[0] = 0
    return 0


@routine
def release(handle: Words) -> Word:
    with when(handle[0]):
        call("aoti_torch_delete_tensor_object", handle[0])
        handle[0] = 0
    return 0


@routine
def allocate(handle: Words, address: Words, tensor: Words, device: Lanes, allocator: Lanes) -> Word:
    """From torch, unless `allocator` is a Python function that fills in the handle."""
    status = Words.zeros(1)
    rank = tensor[RANK]
    with when(tensor[REACH]):
        with when(allocator):
            status[0] = call_python(handle.address, allocator)
        with unless(allocator):
            layout = (rank, tensor.at(SIZES), tensor.at(rank + SIZES), tensor[DTYPE])
            place = (device >> 32, device)
            status[0] = status_of("aoti_torch_empty_strided", *layout, *place, handle.address)
        with unless(status[0]):
            status[0] = status_of("aoti_torch_get_data_ptr", handle[0], address.address)
    return status[0]


@routine
def check(handle: Lanes, address: Words, tensor: Words, device: Lanes, get_address: Lanes) -> Word:
    """Whether it is as described, and within its storage. Gets its address with that function."""
    facts = ("dtype", "dim", "sizes", "strides", "storage_offset", "storage_size", "device_index")
    found = Words.zeros(len(facts))
    wrong = Words.zeros(1)
    places = {fact: found.at(index) for index, fact in enumerate(facts)}
    places |= {"device_type": places["device_index"] + 4}
    for fact, place in places.items():
        with unless(wrong[0]):
            wrong[0] = status_of(f"aoti_torch_get_{fact}", handle, place)
    with unless(wrong[0]):
        wrong[0] = status_of(get_address, handle, address.address)
    dtype, rank, sizes, strides, offset, stored, where = found.first(len(facts))
    is_short = stored < offset * tensor[ITEM_BYTES] + tensor[REACH]
    is_other = differs(dtype, tensor[DTYPE]) | differs(rank, tensor[RANK]) | differs(where, device)
    with control.only_if(is_short | is_other | (address[0] < 1)):
        wrong[0] = STOP
    with unless(wrong[0]), counting_to(rank) as dim:
        size = Words(sizes)[dim]
        minds_stride = differs(size, 1) | differs(tensor[IS_EXACT], 0)
        other_stride = differs(Words(strides)[dim], tensor[rank + dim + SIZES]) & minds_stride
        with control.only_if(differs(size, tensor[dim + SIZES]) | other_stride):
            wrong[0] = STOP
    return wrong[0]


@routine
def compare_starts(a: Words, b: Words) -> Word:
    return choose(a[0] < b[0], -1, choose(b[0] < a[0], 1, 0))


@routine
def disjoint(addresses: Words, reaches: Words, count: Lanes, compare: Lanes) -> Word:
    """Whether no tensor that is written overlaps another. The reach of such a one is negated."""
    spans = Words.on_stack(count * 2)
    ends = Words.zeros(2)
    wrong = Words.zeros(1)
    with counting_to(count) as index:
        spans[index * 2] = addresses[index]
        spans[index * 2 + 1] = reaches[index]
    call("qsort", spans.address, count, 16, compare)
    with counting_to(count) as index:
        start = spans[index * 2]
        reach = spans[index * 2 + 1]
        of_any, of_written = ends.first(2)
        wrong[0] |= choose(start < choose(reach < 0, of_any, of_written), STOP, 0)
        end = choose(reach < 0, start - reach, start + reach)
        ends[0] = choose(of_any < end, end, of_any)
        ends[1] = choose((reach < 0) & (of_written < end), end, of_written)
    return wrong[0]


@routine
def box(value: Words) -> Word:
    """Makes it an optional argument, which the dispatcher will delete."""
    boxed = Words(call("_Znwm", 8))  # operator new
    boxed[0] = value[0]
    value[0] = boxed.address
    return 0


@routine
def unpack(items: Lanes, count: Lanes, handles: Words) -> Word:
    """Deletes a list of tensors, which should have `count`. `handles` runs downwards."""
    found = Words.zeros(2)
    call("torch_list_size", items, found.at(0))
    with counting_to(found[0]) as index:
        call("torch_list_get_item", items, index, found.at(1))
        with control.only_if(index < count):
            handles[index * -1] = found[1]
            found[1] = 0
        release(Words(found.at(1)))
    call("torch_delete_list", items)
    return choose(differs(found[0], count), STOP, 0)


@routine
def with_doubles(function: Lanes, words: Words, doubles: Words) -> Word:
    """Doubles have registers of their own, so their places among the arguments do not matter."""
    numbers = (x.convert("bitcast", F64) for x in doubles.first(DOUBLES))
    return call(function, *words.first(WORDS), *numbers)


@routine
def launch(kernel: Words, addresses: Lanes, count: Lanes, scratch: Lanes, threads: Words) -> Word:
    """Calls a `Launch`, with the addresses of its operands and results.

    `kernel` has its function, data and OpenMP table, how many scratch buffers and further words it
    takes, the offset of each of those buffers, and those words. `threads` is the call's team.
    """
    function, data, openmp, buffers, further = kernel.first(5)
    block = Words.on_stack(count + buffers + further)
    wanted = Words.zeros(1)
    status = Words.on_stack(1)
    copy(block.address, addresses, count)
    copy(block.at(count), kernel.at(5), buffers + further)
    with counting_to(buffers) as index:
        block[count + index] += scratch
    with when(openmp):
        call("torch_get_num_threads", wanted.address)
    with control.only_if(wanted[0] > 1):
        status[0] = team.run(threads, Words(openmp), wanted[0], function, block.address)
    with control.only_if(wanted[0] < 2):
        status[0] = team.run_alone(function, block.address, data)
    return status[0]


@routine
def launch_on_gpu(block: Words, data: Words) -> Word:
    """Launches each phase on the current stream. `driver.Gpu.bind` lays out `data`."""
    launch_kernel, get_stream, on_error, device, buffers, by_value, count, phases = data.first(8)
    parameters = Words.on_stack(count + 1)
    config = Words.on_stack(CONFIG_WORDS)
    stream = Words.zeros(1)
    status = Words.zeros(1)
    wrong = Words.zeros(1)
    with counting_to(count) as index:
        parameters[index] = block.at(index)
    parameters[count] = 0  # CUDA never reads it, but the simulator counts them by it
    with counting_to(buffers) as index:
        address = block[index]
        value_bytes = Words(by_value)[index]
        with unless(value_bytes):
            wrong[0] |= address & 15  # a kernel assumes that its buffers are aligned
        with when(value_bytes):
            block[index] = 0
            call("memcpy", block.at(index), address, value_bytes)
    wrong[0] |= status_of(get_stream, device, stream.address)
    with counting_to(phases) as phase, unless(wrong[0]):
        copy(config.address, data[phase * 2 + 8], CONFIG_WORDS)
        config[CONFIG_STREAM] = stream[0]
        arguments = config.address, data[phase * 2 + 9], parameters.address, 0
        status[0] = STOP
        for _ in range(2):  # `on_error` gives 0 if it has made a second try worthwhile
            with when(status[0]), unless(wrong[0]):
                status[0] = status_of(launch_kernel, *arguments)
                with when(status[0]):
                    wrong[0] = call_python(status[0], on_error)
        wrong[0] |= status[0]
    return choose(differs(wrong[0], 0), STOP, 0)


@routine
def launch_through_hip(config: Words, function: Words, parameters: Lanes, extra: Lanes) -> Word:
    """As `cuLaunchKernelEx`. `function` has `hipModuleLaunchKernel`, and then the kernel."""
    numbers = [config[at // 2] >> 32 * (at % 2) & 0xFFFF_FFFF for at in range(7)]
    return call(function[0], function[1], *numbers, config[CONFIG_STREAM], parameters, extra)
