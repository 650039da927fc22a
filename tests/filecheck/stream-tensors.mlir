// RUN: fxmlir-opt %s --split-input-file --stream-tensors | FileCheck %s

// CHECK-LABEL: @a_large_result_goes_past_the_caches
// CHECK: "kernel.load"({{.*}}) {at = "i0"}
// CHECK: "kernel.store"({{.*}}) {at = "i0", traffic = 67108864 : i64}
func.func @a_large_result_goes_past_the_caches(%x: tensor<8388608xf32>, %y: tensor<8388608xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0"} : (tensor<8388608xf32>) -> f32
    "kernel.store"(%y, %a) {at = "i0"} : (tensor<8388608xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [8388608], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_reduction_prefetches
// CHECK: "kernel.load"({{.*}}) {at = "4096*i0 + r0", prefetch = 1024 : i64}
func.func @a_reduction_prefetches(%x: tensor<524288xf32>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + r0"} : (tensor<524288xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [128, 4096], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @unless_it_is_small
// CHECK-NOT: prefetch =
// CHECK-NOT: traffic =
// CHECK: return
func.func @unless_it_is_small(%x: tensor<16384xf32>, %y: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + r0"} : (tensor<16384xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 4096], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @two_passes_ask_for_the_next_row
// CHECK: "kernel.load"({{.*}}) {at = "4096*i0 + r0", next_row = 16384 : i64, prefetch = 1024 : i64}
func.func @two_passes_ask_for_the_next_row(%x: tensor<524288xf32>, %y: tensor<524288xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + r0"} : (tensor<524288xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %b = arith.divf %a, %s : f32
    "kernel.store"(%y, %b) {at = "4096*i0 + r0"} : (tensor<524288xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [128, 4096], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @unless_the_prefetch_reaches_it
// CHECK: "kernel.load"({{.*}}) {at = "64*i0 + r0", prefetch = 1024 : i64}
func.func @unless_the_prefetch_reaches_it(%x: tensor<524288xf32>, %y: tensor<524288xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "64*i0 + r0"} : (tensor<524288xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    %b = arith.divf %a, %s : f32
    "kernel.store"(%y, %b) {at = "64*i0 + r0"} : (tensor<524288xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [8192, 64], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}
