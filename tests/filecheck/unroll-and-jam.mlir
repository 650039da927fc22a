// RUN: fxmlir-opt %s --split-input-file --unroll-and-jam | FileCheck %s

// CHECK-LABEL: @a_transpose_takes_eight_rows_at_once
// CHECK: {at = "8*i0 + 64*i1"}
// CHECK: {at = "8*i0 + 64*i1 + 7"}
// CHECK: extents = [8, 64]
func.func @a_transpose_takes_eight_rows_at_once(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0 + 64*i1"} : (tensor<4096xf32>) -> f32
    "kernel.store"(%y, %a) {at = "64*i0 + i1"} : (tensor<4096xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [64, 64], parallel = 2, phase = 0, style = "tiled"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @but_not_on_a_gpu
// CHECK: extents = [64, 64]
func.func @but_not_on_a_gpu(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "gpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0 + 64*i1"} : (tensor<4096xf32>) -> f32
    "kernel.store"(%y, %a) {at = "64*i0 + i1"} : (tensor<4096xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [64, 64], parallel = 2, phase = 0, style = "tiled"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @short_rows_go_in_pairs
// CHECK: {at = "128*i0 + r0"}
// CHECK: {at = "128*i0 + r0 + 64"}
// CHECK: extents = [512, 64]
func.func @short_rows_go_in_pairs(%x: tensor<65536xf32>, %y: tensor<65536xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "64*i0 + r0"} : (tensor<65536xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %b = arith.divf %a, %s : f32
    "kernel.store"(%y, %b) {at = "64*i0 + r0"} : (tensor<65536xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [1024, 64], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @long_ones_do_not
// CHECK: extents = [1024, 4096]
func.func @long_ones_do_not(%x: tensor<4194304xf32>, %y: tensor<4194304xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + r0"} : (tensor<4194304xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %b = arith.divf %a, %s : f32
    "kernel.store"(%y, %b) {at = "4096*i0 + r0"} : (tensor<4194304xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [1024, 4096], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @dot_products_share_the_operand_that_is_converted
// CHECK: extents = [{{2|4}}, 16, 1024]
func.func @dot_products_share_the_operand_that_is_converted(%x: tensor<8192xf32>, %w: tensor<16384xi8>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "1024*i0 + r0"} : (tensor<8192xf32>) -> f32
    %b = "kernel.load"(%w) {at = "1024*i1 + r0"} : (tensor<16384xi8>) -> i8
    %c = arith.sitofp %b : i8 to f32
    %p = arith.mulf %a, %c : f32
    %s = "kernel.reduce"(%p) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "16*i0 + i1"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0", "i1", "r0"], extents = [8, 16, 1024], parallel = 2, phase = 0, style = "rows"} : () -> ()
  return
}
