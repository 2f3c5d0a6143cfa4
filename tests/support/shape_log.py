"""Makes a model report the shapes of its subgraphs' values, which no runtime hands out.

Each subgraph gets one more result, a vector that logs its run: ENTER, then the number, rank and dims of each
value, then the logs of the subgraphs within, then LEAVE. The nodes used mean the same at every opset.
"""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PADDING, ENTER, LEAVE, FIRST_VALUE = range(-1, 3)
_SPARE_ENTRIES = 4096  # a Scan's steps must log equally much, so each is padded
_MEASURABLE = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1)}


class ShapeLog:
    """Edits `model`. `outputs` names the logs in its main graph."""

    def __init__(self, model):
        self._opset = next((entry.version for entry in model.opset_import if not entry.domain), 0)
        self._names = (f"shape_log_{count}" for count in itertools.count())
        self._values = []
        self.outputs = self._inner_logs(model.graph)

    def read(self, log):
        """Yields ENTER, LEAVE, and for each value its ValueInfoProto and its shape."""
        entries = iter(log.tolist())
        for entry in entries:
            if entry >= FIRST_VALUE:
                yield self._values[entry - FIRST_VALUE], tuple(itertools.islice(entries, next(entries)))
            elif entry != PADDING:
                yield entry

    def _add(self, graph, op_type, *inputs, **attributes):
        graph.node.append(helper.make_node(op_type, inputs, [name := next(self._names)], **attributes))
        return name

    def _constant(self, graph, entries):
        return self._add(graph, "Constant", value=numpy_helper.from_array(np.array(entries, np.int64)))

    def _log(self, graph):
        inner = self._inner_logs(graph)
        parts = [self._constant(graph, [ENTER])]
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.type.tensor_type.elem_type in _MEASURABLE:
                shape = self._add(graph, "Shape", info.name)
                number = self._constant(graph, [FIRST_VALUE + len(self._values)])
                parts += [number, self._add(graph, "Shape", shape), shape]
                self._values.append(onnx.ValueInfoProto(name=info.name, type=info.type))
        del graph.value_info[:]
        return self._add(graph, "Concat", *parts, *inner, self._constant(graph, [LEAVE]), axis=0)

    def _inner_logs(self, graph):
        extend = {"If": self._if, "Loop": self._loop, "SequenceMap": self._sequence_map}
        if self._opset > 8:
            extend["Scan"] = self._scan
        nodes = [node for node in graph.node if not node.domain and node.op_type in extend]
        return [extend[node.op_type](graph, node, {a.name: a for a in node.attribute}) for node in nodes]

    def _new_output(self, node, index):
        node.output.extend([""] * (index - len(node.output)))
        node.output.insert(index, name := next(self._names))
        return name

    def _if(self, graph, node, attributes):
        for branch in (attribute.g for attribute in attributes.values()):
            log = self._log(branch)
            if 8 < self._opset < 11:  # the branches' lengths must not be seen to differ
                log = self._unpadded(branch, log)
            branch.output.append(_vector(log))
        return self._new_output(node, len(branch.output) - 1)

    def _loop(self, graph, node, attributes):
        body, so_far, empty = attributes["body"].g, next(self._names), next(self._names)
        carried = len(body.input) - 2
        body.output.insert(1 + carried, _vector(self._add(body, "Concat", so_far, self._log(body), axis=0)))
        body.input.append(_vector(so_far))
        node.input.extend([""] * (2 - len(node.input)) + [empty])
        nothing = numpy_helper.from_array(np.zeros(0, np.int64))
        graph.node.insert(0, helper.make_node("Constant", [], [empty], value=nothing))
        return self._new_output(node, carried)

    def _scan(self, graph, node, attributes):
        body = attributes["body"].g
        size = _SPARE_ENTRIES + 8 * len(body.value_info)
        padded = self._add(body, "Concat", self._log(body), self._constant(body, [PADDING] * size), axis=0)
        body.output.append(
            _vector(self._add(body, "Gather", padded, self._constant(body, range(size))), size)
        )
        for name in attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
            attributes[name].ints.append(0)
        steps = self._new_output(node, len(body.output) - 1)
        return self._unpadded(graph, self._add(graph, "Reshape", steps, self._constant(graph, [-1])))

    def _unpadded(self, graph, log):
        used = self._add(graph, "Greater", log, self._constant(graph, PADDING))
        return self._add(graph, "Compress", log, used)

    def _sequence_map(self, graph, node, attributes):
        body = attributes["body"].g
        body.output.append(_vector(self._log(body)))
        logs = self._new_output(node, len(body.output) - 1)
        not_empty = self._add(graph, "SequenceInsert", logs, self._constant(graph, [PADDING]))
        return self._add(graph, "ConcatFromSequence", not_empty, axis=0)


def _vector(name, size=None):
    return helper.make_tensor_value_info(name, TensorProto.INT64, [size])
