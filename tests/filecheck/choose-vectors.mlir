// RUN: fxmlir-opt %s --split-input-file --effects --decompose --canonicalize --cse --fuse --lower-to-loops --merge-axes --choose-vectors | FileCheck %s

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

// CHECK-LABEL: @columns_have_a_strip_of_accumulators
// CHECK: "kernel.reduce"({{.*}}) {axes = ["r0"], kind = "sum"}
// CHECK: style = "columns", vectors = {lanes = {i0 = 32 : i64}
// CHECK-SAME: strip = 1024 : i64
func.func @columns_have_a_strip_of_accumulators(%x: tensor<20x100xf32>) -> tensor<100xf32> {
  %y = "aten.sum.dim_IntList"(%x) {dim = [0]} : (tensor<20x100xf32>) -> tensor<100xf32>
  return %y : tensor<100xf32>
}

// -----

// CHECK-LABEL: @a_tile_has_a_narrow_strip
// CHECK: strip = 64 : i64
func.func @a_tile_has_a_narrow_strip(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0 + 64*i1"} : (tensor<4096xf32>) -> f32
    "kernel.store"(%y, %a) {at = "64*i0 + i1"} : (tensor<4096xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [64, 64], parallel = 2, phase = 0, style = "tiled"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_gpu_gets_none
// CHECK-NOT: vectors =
// CHECK: return
func.func @a_gpu_gets_none(%x: tensor<128xf32>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "gpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0"} : (tensor<128xf32>) -> f32
    "kernel.store"(%y, %a) {at = "i0"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [128], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}
