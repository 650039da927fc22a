// RUN: fxmlir-opt %s --split-input-file --split-concatenations | FileCheck %s

// CHECK-LABEL: @each_arm_along_an_outer_axis_gets_a_nest
// CHECK-NOT: arith
// CHECK: extents = [128]
// CHECK-NOT: arith.select
// CHECK: arith.negf
// CHECK-NEXT: {at = "i1 + 128"}
// CHECK-NEXT: extents = [192]
func.func @each_arm_along_an_outer_axis_gets_a_nest(%x: tensor<320xf32>, %y: tensor<320xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %c = "kernel.when"() {when = ["1 - i0"]} : () -> i1
    %a = "kernel.load"(%x) {at = "64*i0 + i1"} : (tensor<320xf32>) -> f32
    %n = arith.negf %a : f32
    %b = arith.select %c, %a, %n : f32
    "kernel.store"(%y, %b) {at = "64*i0 + i1"} : (tensor<320xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [5, 64], parallel = 2, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @arms_along_the_lanes_share_one
// CHECK: arith.select
// CHECK: extents = [5, 64]
func.func @arms_along_the_lanes_share_one(%x: tensor<320xf32>, %y: tensor<320xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %c = "kernel.when"() {when = ["31 - i1"]} : () -> i1
    %a = "kernel.load"(%x) {at = "64*i0 + i1"} : (tensor<320xf32>) -> f32
    %n = arith.negf %a : f32
    %b = arith.select %c, %a, %n : f32
    "kernel.store"(%y, %b) {at = "64*i0 + i1"} : (tensor<320xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [5, 64], parallel = 2, phase = 0, style = "flat"} : () -> ()
  return
}
