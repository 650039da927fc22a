// RUN: fxmlir-opt %s --split-input-file --merge-into-tables | FileCheck %s

// CHECK-LABEL: @three_that_are_alike_share_a_body
// CHECK: extents = ["t0"]
// CHECK-SAME: table = {buffers = {{\[\[}}0, 3], [1, 4], [2, 5]], sizes = [10, 20, 30]}
// CHECK-NEXT: return
func.func @three_that_are_alike_share_a_body(%u: tensor<10xf32>, %v: tensor<20xf32>, %w: tensor<30xf32>, %x: tensor<10xf32>, %y: tensor<20xf32>, %z: tensor<30xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "in", "out", "out", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%u) {at = "i0"} : (tensor<10xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%x, %b) {at = "i0"} : (tensor<10xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [10], parallel = 1, phase = 0, style = "flat"} : () -> ()
  "kernel.nest"() ({
    %a = "kernel.load"(%v) {at = "i0"} : (tensor<20xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%y, %b) {at = "i0"} : (tensor<20xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [20], parallel = 1, phase = 0, style = "flat"} : () -> ()
  "kernel.nest"() ({
    %a = "kernel.load"(%w) {at = "i0"} : (tensor<30xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%z, %b) {at = "i0"} : (tensor<30xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [30], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @two_are_too_few
// CHECK-NOT: table =
// CHECK: return
func.func @two_are_too_few(%u: tensor<10xf32>, %v: tensor<20xf32>, %w: tensor<30xf32>, %x: tensor<10xf32>, %y: tensor<20xf32>, %z: tensor<30xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "in", "out", "out", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%u) {at = "i0"} : (tensor<10xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%x, %b) {at = "i0"} : (tensor<10xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [10], parallel = 1, phase = 0, style = "flat"} : () -> ()
  "kernel.nest"() ({
    %a = "kernel.load"(%v) {at = "i0"} : (tensor<20xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%y, %b) {at = "i0"} : (tensor<20xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [20], parallel = 1, phase = 0, style = "flat"} : () -> ()
  "kernel.nest"() ({
    %a = "kernel.load"(%w) {at = "i0"} : (tensor<30xf32>) -> f32
    %b = math.exp %a : f32
    "kernel.store"(%z, %b) {at = "i0"} : (tensor<30xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [30], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

// CHECK-LABEL: @nor_may_they_be_of_different_phases
// CHECK-NOT: table =
// CHECK: return
func.func @nor_may_they_be_of_different_phases(%u: tensor<10xf32>, %v: tensor<20xf32>, %w: tensor<30xf32>, %x: tensor<10xf32>, %y: tensor<20xf32>, %z: tensor<30xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "in", "in", "out", "out", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%u) {at = "i0"} : (tensor<10xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%x, %b) {at = "i0"} : (tensor<10xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [10], parallel = 1, phase = 0, style = "flat"} : () -> ()
  "kernel.nest"() ({
    %a = "kernel.load"(%v) {at = "i0"} : (tensor<20xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%y, %b) {at = "i0"} : (tensor<20xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [20], parallel = 1, phase = 0, style = "flat"} : () -> ()
  "kernel.nest"() ({
    %a = "kernel.load"(%w) {at = "i0"} : (tensor<30xf32>) -> f32
    %b = arith.negf %a : f32
    "kernel.store"(%z, %b) {at = "i0"} : (tensor<30xf32>, f32) -> ()
  }) {axes = ["i0"], extents = [30], parallel = 1, style = "flat", phase = 1} : () -> ()
  return
}
