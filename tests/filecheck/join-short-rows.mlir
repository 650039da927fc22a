// RUN: fxmlir-opt %s --split-input-file --join-short-rows | FileCheck %s

// CHECK-LABEL: @channels_share_a_run
// CHECK: {at = "6272*i0 + 3136*i1 + i2"}
// CHECK: {at = "{{.*}}i2 // 49{{.*}}"}
// CHECK: axes = ["i1", "i0", "i2"], extents = [2, 32, 3136]
func.func @channels_share_a_run(%x: tensor<200704xf32>, %s: tensor<128xf32>, %y: tensor<200704xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "6272*i0 + 49*i1 + i2"} : (tensor<200704xf32>) -> f32
    %b = "kernel.load"(%s) {at = "i1"} : (tensor<128xf32>) -> f32
    %c = arith.mulf %a, %b : f32
    %d = math.tanh %c : f32
    "kernel.store"(%y, %d) {at = "6272*i0 + 49*i1 + i2"} : (tensor<200704xf32>, f32) -> ()
  }) {axes = ["i0", "i1", "i2"], extents = [32, 128, 49], parallel = 3, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @not_for_few_images
// CHECK: extents = [4, 128, 49]
func.func @not_for_few_images(%x: tensor<25088xf32>, %s: tensor<128xf32>, %y: tensor<25088xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "6272*i0 + 49*i1 + i2"} : (tensor<25088xf32>) -> f32
    %b = "kernel.load"(%s) {at = "i1"} : (tensor<128xf32>) -> f32
    %c = arith.mulf %a, %b : f32
    %d = math.tanh %c : f32
    "kernel.store"(%y, %d) {at = "6272*i0 + 49*i1 + i2"} : (tensor<25088xf32>, f32) -> ()
  }) {axes = ["i0", "i1", "i2"], extents = [4, 128, 49], parallel = 3, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @nor_with_little_to_compute
// CHECK: extents = [32, 128, 49]
func.func @nor_with_little_to_compute(%x: tensor<200704xf32>, %s: tensor<128xf32>, %y: tensor<200704xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "6272*i0 + 49*i1 + i2"} : (tensor<200704xf32>) -> f32
    %b = "kernel.load"(%s) {at = "i1"} : (tensor<128xf32>) -> f32
    %c = arith.mulf %a, %b : f32
    %d = math.absf %c : f32
    "kernel.store"(%y, %d) {at = "6272*i0 + 49*i1 + i2"} : (tensor<200704xf32>, f32) -> ()
  }) {axes = ["i0", "i1", "i2"], extents = [32, 128, 49], parallel = 3, phase = 0, style = "flat"} : () -> ()
  return
}
