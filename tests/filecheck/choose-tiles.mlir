// RUN: fxmlir-opt %s --split-input-file --target=cuda --decompose --canonicalize --cse --fuse --lower-to-loops --merge-axes --choose-tiles | FileCheck %s

// CHECK-LABEL: @a_thread_moves_sixteen_bytes
// CHECK: style = "flat", tile = {grid = [{axes = ["i0"], block = 1024 : i64, name = "x"}], inner = [], vector = 8 : i64, warps = 4 : i64}}
func.func @a_thread_moves_sixteen_bytes(%x: tensor<1000000xbf16>) -> tensor<1000000xbf16> {
  %y = "aten.exp.default"(%x) : (tensor<1000000xbf16>) -> tensor<1000000xbf16>
  return %y : tensor<1000000xbf16>
}

// -----

// CHECK-LABEL: @a_small_tensor_has_small_blocks
// CHECK: block = 128 : i64, name = "x"}], inner = [], vector = 4 : i64
func.func @a_small_tensor_has_small_blocks(%x: tensor<4096xf32>) -> tensor<4096xf32> {
  %y = "aten.exp.default"(%x) : (tensor<4096xf32>) -> tensor<4096xf32>
  return %y : tensor<4096xf32>
}

// -----

!t = tensor<100x64xf32>
!transposed = tensor<100x64xf32, {strides = [1, 100]}>

// CHECK-LABEL: @a_transpose_has_a_square_tile
// CHECK: style = "tiled", tile = {grid = [{axes = ["i0"], block = 64 : i64, name = "y"}, {axes = ["i1"], block = 64 : i64, name = "x"}]
func.func @a_transpose_has_a_square_tile(%x: !t, %y: !transposed) -> !t {
  %z = "aten.add.Tensor"(%x, %y) : (!t, !transposed) -> !t
  return %z : !t
}

// -----

// CHECK-LABEL: @a_row_is_held_whole
// CHECK: "kernel.reduce"({{.*}}) {axes = ["r0"], kind = "sum"}
// CHECK: grid = [{axes = ["i0"], block = 1 : i64, name = "x"}], inner = [{axes = ["r0"], block = 8192 : i64, name = "r0"}], vector = 4 : i64, warps = 16 : i64
func.func @a_row_is_held_whole(%x: tensor<4x4100xf32>) -> tensor<4x4100xf32> {
  %p = "aten.softmax.int"(%x) {dim = 1} : (tensor<4x4100xf32>) -> tensor<4x4100xf32>
  return %p : tensor<4x4100xf32>
}

// -----

// The block is the same for any number of rows.
// CHECK-LABEL: @short_rows_share_a_program
// CHECK: grid = [{axes = ["i0"], block = 16 : i64, name = "x"}], inner = [{axes = ["r0"], block = 64 : i64, name = "r0"}]
func.func @short_rows_share_a_program(%x: tensor<2x64xf32>) -> tensor<2x64xf32> {
  %p = "aten.softmax.int"(%x) {dim = 1} : (tensor<2x64xf32>) -> tensor<2x64xf32>
  return %p : tensor<2x64xf32>
}

// -----

!t = tensor<4x?xf32, {sizes = ["n"]}>

// CHECK-LABEL: @a_row_of_unknown_length_is_looped_over
// CHECK: inner = [{axes = ["r0"], block = 1024 : i64, looped = true, name = "r0"}]
module attributes {fx.symbols = {n = {min = 0, example = 3}}} {
  func.func @a_row_of_unknown_length_is_looped_over(%x: !t) -> !t {
    %p = "aten.softmax.int"(%x) {dim = 1} : (!t) -> !t
    return %p : !t
  }
}

// -----

// CHECK-LABEL: @columns_have_a_tile_of_both
// CHECK: style = "columns", tile = {grid = [{axes = ["i0"], block = 128 : i64, name = "x"}], inner = [{axes = ["r0"], block = 32 : i64, name = "r0"}]
func.func @columns_have_a_tile_of_both(%x: tensor<20x100xf32>) -> tensor<100xf32> {
  %y = "aten.sum.dim_IntList"(%x) {dim = [0]} : (tensor<20x100xf32>) -> tensor<100xf32>
  return %y : tensor<100xf32>
}

// -----

// CHECK-LABEL: @a_cpu_gets_none
// CHECK-NOT: tile =
// CHECK: return
func.func @a_cpu_gets_none(%x: tensor<128xf32>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0"} : (tensor<128xf32>) -> f32
    "kernel.store"(%y, %a) {at = "i0"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [128], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}
