// RUN: fxmlir-opt %s --split-input-file --unroll-short-axes | FileCheck %s

// The copies share the load, which does not vary along that axis.
// CHECK-LABEL: @a_listed_axis_is_unrolled
// CHECK-NEXT: "kernel.nest"
// CHECK-NEXT: %[[A:.+]] = "kernel.load"({{.*}}) {at = "i0"}
// CHECK-NEXT: "kernel.store"({{.*}}, %[[A]]) {at = "2*i0"}
// CHECK-NEXT: "kernel.store"({{.*}}, %[[A]]) {at = "2*i0 + 1"}
// CHECK-NEXT: axes = ["i0"], extents = [100], parallel = 1 : i64, phase = 0 : i64, style = "flat"}
func.func @a_listed_axis_is_unrolled(%x: tensor<100xf32>, %y: tensor<200xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0"} : (tensor<100xf32>) -> f32
    "kernel.store"(%y, %a) {at = "2*i0 + i1"} : (tensor<200xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [100, 2], parallel = 2, phase = 0, style = "flat", unroll = ["i1"]} : () -> ()
  return
}

// -----

// CHECK-LABEL: @another_stays
// CHECK: axes = ["i0", "i1"], extents = [100, 2]
func.func @another_stays(%x: tensor<100xf32>, %y: tensor<200xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0"} : (tensor<100xf32>) -> f32
    "kernel.store"(%y, %a) {at = "2*i0 + i1"} : (tensor<200xf32>, f32) -> ()
  }) {axes = ["i0", "i1"], extents = [100, 2], parallel = 2, phase = 0, style = "flat"} : () -> ()
  return
}
