// RUN: fxmlir-opt %s --split-input-file --decompose --canonicalize --cse --fuse --schedule | FileCheck %s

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
