// RUN: fxmlir-opt %s --split-input-file --choose-vectors --reuse-inputs | FileCheck %s

// CHECK-LABEL: @a_result_may_take_the_place_of_its_operand
// CHECK-SAME: kernel.overwrites = {{\[\[}}0, 0]]
func.func @a_result_may_take_the_place_of_its_operand(%x: tensor<128xf32>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0"} : (tensor<128xf32>) -> f32
    "kernel.store"(%y, %a) {at = "i0"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [128], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @not_of_one_that_is_read_elsewhere
// CHECK-NOT: kernel.overwrites
// CHECK: "kernel.nest"
func.func @not_of_one_that_is_read_elsewhere(%x: tensor<128xf32>, %y: tensor<128xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "127 - i0"} : (tensor<128xf32>) -> f32
    "kernel.store"(%y, %a) {at = "i0"} : (tensor<128xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [128], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @nor_with_an_overlapped_tail
// CHECK-NOT: kernel.overwrites
// CHECK: tail = "overlapped"
func.func @nor_with_an_overlapped_tail(%x: tensor<100xf32>, %y: tensor<100xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "i0"} : (tensor<100xf32>) -> f32
    "kernel.store"(%y, %a) {at = "i0"} : (tensor<100xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [100], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}
