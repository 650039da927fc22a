// What `schedule` writes down for a CPU: strips, lanes, tails, pairing, kept values and carries.
// RUN: fxmlir-opt %s --split-input-file --effects --decompose --canonicalize --cse --fuse --schedule | FileCheck %s

// CHECK-LABEL: @whole_vectors_need_no_tail
// CHECK: style = "flat", vectors = {lanes = {i0 = 64 : i64}, loops = [{axis = "i0", pieces = [{start = 0 : i64, stop = 8192 : i64, tail = "none"}]}], strip = 4096 : i64}
func.func @whole_vectors_need_no_tail(%x: tensor<8192xf32>) -> tensor<8192xf32> {
  %y = "aten.exp.default"(%x) : (tensor<8192xf32>) -> tensor<8192xf32>
  return %y : tensor<8192xf32>
}

// -----

// CHECK-LABEL: @narrower_registers_have_fewer_lanes
// CHECK: lanes = {i0 = 32 : i64}
module attributes {fx.vector_bits = 256} {
  func.func @narrower_registers_have_fewer_lanes(%x: tensor<8192xf32>) -> tensor<8192xf32> {
    %y = "aten.exp.default"(%x) : (tensor<8192xf32>) -> tensor<8192xf32>
    return %y : tensor<8192xf32>
  }
}

// -----

// CHECK-LABEL: @a_store_may_be_repeated
// CHECK: stop = 100 : i64, tail = "overlapped"
func.func @a_store_may_be_repeated(%x: tensor<100xf32>) -> tensor<100xf32> {
  %y = "aten.exp.default"(%x) : (tensor<100xf32>) -> tensor<100xf32>
  return %y : tensor<100xf32>
}

// -----

// CHECK-LABEL: @a_store_in_place_may_not
// CHECK: stop = 100 : i64, tail = "masked"
func.func @a_store_in_place_may_not(%x: tensor<100xf32>) -> tensor<100xf32> {
  %y = "aten.exp_.default"(%x) {fx.writes = [0], fx.aliases = [0]} : (tensor<100xf32>) -> tensor<100xf32>
  return %y : tensor<100xf32>
}

// -----

// CHECK-LABEL: @each_arm_of_a_concatenation_is_a_piece
// CHECK: pieces = [{start = 0 : i64, stop = 100 : i64, tail = "overlapped"}, {start = 100 : i64, stop = 164 : i64, tail = "none"}]
func.func @each_arm_of_a_concatenation_is_a_piece(%x: tensor<4x100xf32>, %y: tensor<4x64xf32>) -> tensor<4x164xf32> {
  %n = "aten.neg.default"(%x) : (tensor<4x100xf32>) -> tensor<4x100xf32>
  %z = "aten.cat.default"(%n, %y) {tensors = [0 : index, 1 : index], dim = 1} : (tensor<4x100xf32>, tensor<4x64xf32>) -> tensor<4x164xf32>
  return %z : tensor<4x164xf32>
}

// -----

// CHECK-LABEL: @whole_vectors_of_bfloat16_are_paired
// CHECK: tail = "none"}]}], paired = true
func.func @whole_vectors_of_bfloat16_are_paired(%x: tensor<512xbf16>) -> tensor<512xbf16> {
  %y = "aten.exp.default"(%x) : (tensor<512xbf16>) -> tensor<512xbf16>
  return %y : tensor<512xbf16>
}

// -----

// CHECK-LABEL: @a_tail_that_only_stores_is_paired
// CHECK: tail = "overlapped"}]}], paired = true
func.func @a_tail_that_only_stores_is_paired(%x: tensor<500xbf16>) -> tensor<500xbf16> {
  %y = "aten.exp.default"(%x) : (tensor<500xbf16>) -> tensor<500xbf16>
  return %y : tensor<500xbf16>
}

// -----

// The loops take the maximum, sum and store. Only the last may take an element twice.
// CHECK-LABEL: @a_softmax_keeps_its_exponentials
// CHECK: "kernel.load"({{.*}}) {at = "4100*i0 + r0", prefetch = 1024 : i64}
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

// CHECK-LABEL: @a_row_too_long_for_the_cache_is_not_kept
// CHECK-NOT: cached_by
// CHECK: style = "rows"
func.func @a_row_too_long_for_the_cache_is_not_kept(%x: tensor<4x20000xf32>) -> tensor<4x20000xf32> {
  %p = "aten.softmax.int"(%x) {dim = 1} : (tensor<4x20000xf32>) -> tensor<4x20000xf32>
  return %p : tensor<4x20000xf32>
}

// -----

// CHECK-LABEL: @columns_have_a_strip_of_accumulators
// CHECK: "kernel.reduce"({{.*}}) {axes = ["r0"], kind = "sum"}
// CHECK: style = "columns", vectors = {lanes = {i0 = 32 : i64}
// CHECK-SAME: strip = 1024 : i64
func.func @columns_have_a_strip_of_accumulators(%x: tensor<20x100xf32>) -> tensor<100xf32> {
  %y = "aten.sum.dim_IntList"(%x) {dim = [0]} : (tensor<20x100xf32>) -> tensor<100xf32>
  return %y : tensor<100xf32>
}

// -----

!t = tensor<?x64xf32, {sizes = ["n"]}>
!transposed = tensor<?x64xf32, {sizes = ["n"], strides = [1, "n"]}>

// CHECK-LABEL: @a_long_example_is_tiled
// CHECK-NOT: kernel.tuned_for
// CHECK: style = "tiled"
// CHECK-SAME: strip = 64 : i64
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
// CHECK: kernel.tuned_for = ["-s0 + 15"]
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

// -----

// CHECK-LABEL: @a_large_result_goes_past_the_caches
// CHECK: "kernel.store"({{.*}}) {at = "i0", traffic = 67108864 : i64}
func.func @a_large_result_goes_past_the_caches(%x: tensor<8388608xf32>) -> tensor<8388608xf32> {
  %y = "aten.neg.default"(%x) : (tensor<8388608xf32>) -> tensor<8388608xf32>
  return %y : tensor<8388608xf32>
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

!image = tensor<1x64x6x10xf32, {strides = [3840, 1, 640, 64]}>
!sliding = tensor<1x64x4x8xf32, {strides = [2048, 1, 512, 64]}>
!apart = tensor<1x64x3x5xf32, {strides = [960, 1, 320, 64]}>

// CHECK-LABEL: @overlapping_windows_are_computed_together
// CHECK: extents = [4, 2, 64]{{.*}}lanes = {i2 = 16 : i64}
// CHECK: extents = [3, 5, 64]{{.*}}lanes = {i2 = 64 : i64}
func.func @overlapping_windows_are_computed_together(%x: !image) -> !sliding {
  %y = "aten.max_pool2d.default"(%x) {kernel_size = [3, 3], stride = [1, 1]} : (!image) -> !sliding
  return %y : !sliding
}

func.func @windows_that_share_nothing_are_not(%x: !image) -> !apart {
  %y = "aten.max_pool2d.default"(%x) {kernel_size = [2, 2]} : (!image) -> !apart
  return %y : !apart
}
