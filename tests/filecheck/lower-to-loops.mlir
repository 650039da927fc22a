// RUN: fxmlir-opt %s --split-input-file --effects --decompose --canonicalize --cse --fuse --lower-to-loops | FileCheck %s

// CHECK-LABEL: @a_short_last_axis_is_to_be_unrolled
// CHECK: kernel.roles = ["in", "in", "out"], kernel.target = "cpu"
// CHECK: axes = ["i0", "i1"], extents = [100, 2], parallel = 2 : i64, phase = 0 : i64, style = "flat", unroll = ["i1"]}
func.func @a_short_last_axis_is_to_be_unrolled(%x: tensor<100x2xf32>, %y: tensor<100x1xf32>) -> tensor<100x2xf32> {
  %z = "aten.mul.Tensor"(%x, %y) : (tensor<100x2xf32>, tensor<100x1xf32>) -> tensor<100x2xf32>
  return %z : tensor<100x2xf32>
}

// -----

// CHECK-LABEL: @unless_it_will_merge_with_its_neighbour
// CHECK: extents = [100, 2], parallel = 2 : i64, phase = 0 : i64, style = "flat"}
func.func @unless_it_will_merge_with_its_neighbour(%x: tensor<100x2xf32>) -> tensor<100x2xf32> {
  %y = "aten.exp.default"(%x) : (tensor<100x2xf32>) -> tensor<100x2xf32>
  return %y : tensor<100x2xf32>
}

// -----

!t = tensor<?x64xf32, {sizes = ["n"]}>
!transposed = tensor<?x64xf32, {sizes = ["n"], strides = [1, "n"]}>

// CHECK-LABEL: @a_long_example_is_tiled
// CHECK-NOT: kernel.tuned_for
// CHECK: style = "tiled"
module attributes {fx.symbols = {n = {min = 0, example = 100}}} {
  func.func @a_long_example_is_tiled(%x: !t, %y: !transposed) -> !t {
    %z = "aten.add.Tensor"(%x, %y) : (!t, !transposed) -> !t
    return %z : !t
  }
}

// -----

!t = tensor<?x64xf32, {sizes = ["n"]}>
!transposed = tensor<?x64xf32, {sizes = ["n"], strides = [1, "n"]}>

// CHECK-LABEL: @a_short_example_is_not
// CHECK: kernel.tuned_for = ["-s0 + 7"]
// CHECK: style = "flat"
module attributes {fx.symbols = {n = {min = 0, example = 5}}} {
  func.func @a_short_example_is_not(%x: !t, %y: !transposed) -> !t {
    %z = "aten.add.Tensor"(%x, %y) : (!t, !transposed) -> !t
    return %z : !t
  }
}

// -----

!t = tensor<400x?xf32, {sizes = ["n"]}>

// A row of 3 would be a column, whose sum is in another order.
// CHECK-LABEL: @an_example_does_not_choose_the_order_of_a_sum
// CHECK-NOT: kernel.tuned_for
// CHECK: style = "rows"
module attributes {fx.symbols = {n = {min = 0, example = 3}}} {
  func.func @an_example_does_not_choose_the_order_of_a_sum(%x: !t) -> tensor<400xf32> {
    %y = "aten.sum.dim_IntList"(%x) {dim = [1]} : (!t) -> tensor<400xf32>
    return %y : tensor<400xf32>
  }
}

// -----

!t = tensor<?x64xf32, {sizes = ["n"]}>
!transposed = tensor<?x64xf32, {sizes = ["n"], strides = [1, "n"]}>

// CHECK-LABEL: @nor_what_contracts_under_fast_numerics
// CHECK-NOT: kernel.tuned_for
// CHECK: style = "tiled"
module attributes {fx.numerics = "fast", fx.symbols = {n = {min = 0, example = 5}}} {
  func.func @nor_what_contracts_under_fast_numerics(%x: !t, %y: !transposed) -> !t {
    %z = "aten.add.Tensor"(%x, %y) : (!t, !transposed) -> !t
    return %z : !t
  }
}
