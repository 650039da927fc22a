// The passes of the pipeline, together. Each also has a file of its own.
// RUN: fxmlir-opt %s --split-input-file --effects --decompose --canonicalize --cse --fuse --schedule | FileCheck %s

!t = tensor<?x8x16xf32, {sizes = ["n"]}>

// CHECK-LABEL: @contiguous_axes_merge
// CHECK: "kernel.nest"
// CHECK-NEXT: "kernel.load"({{.*}}) {at = "i2",
// CHECK-NEXT: math.exp
// CHECK-NEXT: "kernel.store"({{.*}}) {at = "i2",
// CHECK-NEXT: extents = ["128*s0"], parallel = 1 : i64, phase = 0 : i64, style = "flat"
module attributes {fx.symbols = {n = {min = 0}}} {
  func.func @contiguous_axes_merge(%x: !t) -> !t {
    %y = "aten.exp.default"(%x) : (!t) -> !t
    return %y : !t
  }
}

// -----

// CHECK-LABEL: @a_group_nests_within_its_row
// CHECK: "kernel.load"({{.*}}) {at = "256*i0 + 32*r0 + r1"}
// CHECK: "kernel.reduce"({{.*}}) {axes = ["r0", "r1"], kind = "max"}
// CHECK: "kernel.reduce"({{.*}}) {axes = ["r1"], kind = "min", within = ["r0"]}
// CHECK: extents = [4, 8, 32], parallel = 1
func.func @a_group_nests_within_its_row(%x: tensor<4x256xf32>) -> tensor<4x8xf32> {
  %p = "aten.softmax.int"(%x) {dim = 1} : (tensor<4x256xf32>) -> tensor<4x256xf32>
  %g = "aten.view.default"(%p) {size = [4, 8, 32], fx.aliases = [0]} : (tensor<4x256xf32>) -> tensor<4x8x32xf32>
  %m = "aten.amin.default"(%g) {dim = [2]} : (tensor<4x8x32xf32>) -> tensor<4x8xf32>
  return %m : tensor<4x8xf32>
}

// -----

// CHECK-LABEL: @a_long_sum_is_split_in_fixed_chunks
// CHECK: kernel.roles = ["in", "out", "scratch"], kernel.target = "gpu"
// CHECK: extents = [25, "min(-4096*c + 100000, 4096)"], parallel = 1 : i64, phase = 0
// CHECK: extents = [25], parallel = 0 : i64, phase = 1
module attributes {fx.device = "cuda:0"} {
  func.func @a_long_sum_is_split_in_fixed_chunks(%x: tensor<100000xf32>) -> tensor<f32> {
    %y = "aten.sum.default"(%x) : (tensor<100000xf32>) -> tensor<f32>
    return %y : tensor<f32>
  }
}

// -----

// The loops take the maximum, sum and store. Only the last may take an element twice.
// CHECK-LABEL: @a_softmax_keeps_its_exponentials
// CHECK: "kernel.load"({{.*}}) {at = "4100*i0 + r0", next_row = 16400 : i64, prefetch = 1024 : i64}
// CHECK: math.exp %{{.*}} {kernel.cached_by = 1 : i64}
// CHECK: "kernel.reduce"({{.*}}) {axes = ["r0"], cascade_every = 32 : i64, kind = "sum"}
// CHECK: style = "rows", vectors = {lanes = {r0 = 64 : i64}
// CHECK-SAME: tail = "masked"
// CHECK-SAME: tail = "masked"
// CHECK-SAME: tail = "overlapped"}]}]}
func.func @a_softmax_keeps_its_exponentials(%x: tensor<64x4100xf32>) -> tensor<64x4100xf32> {
  %p = "aten.softmax.int"(%x) {dim = 1} : (tensor<64x4100xf32>) -> tensor<64x4100xf32>
  return %p : tensor<64x4100xf32>
}

// -----

// CHECK-LABEL: @a_softmax_across_columns_narrows_its_strip
// CHECK: math.exp %{{.*}} {kernel.cached_by = 1 : i64}
// CHECK: arith.divf %{{.*}} {kernel.hoisted = true}
// CHECK: strip = 128 : i64
func.func @a_softmax_across_columns_narrows_its_strip(%x: tensor<100x900xf32>) -> tensor<100x900xf32> {
  %p = "aten.softmax.int"(%x) {dim = 0} : (tensor<100x900xf32>) -> tensor<100x900xf32>
  return %p : tensor<100x900xf32>
}

// -----

!t = tensor<4x?xf32, {sizes = ["n"]}>

// CHECK-LABEL: @a_gpu_takes_a_softmax_of_unknown_length_online
// CHECK: "kernel.reduce"({{.*}}) {axes = ["r0"], cascade_every = 32 : i64, kind = "sum_exp"}
// CHECK: inner = [{axes = ["r0"], block = 1024 : i64, looped = true, name = "r0"}]
module attributes {fx.target = "cuda", fx.symbols = {n = {min = 0, example = 3}}} {
  func.func @a_gpu_takes_a_softmax_of_unknown_length_online(%x: !t) -> !t {
    %p = "aten.softmax.int"(%x) {dim = 1} : (!t) -> !t
    return %p : !t
  }
}
