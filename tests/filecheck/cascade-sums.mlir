// RUN: fxmlir-opt %s --split-input-file --cascade-sums | FileCheck %s

// CHECK-LABEL: @a_lane_with_many_terms_cascades
// CHECK: {axes = ["r0"], cascade_every = 32 : i64, kind = "sum"}
func.func @a_lane_with_many_terms_cascades(%x: tensor<16384xf32>, %y: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + r0"} : (tensor<16384xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 4096], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 64}, loops = [{axis = "r0", pieces = [{start = 0, stop = 4096, tail = "none"}]}]}} : () -> ()
  return
}

// -----

// CHECK-LABEL: @one_with_32_does_not
// CHECK: {axes = ["r0"], kind = "sum"}
func.func @one_with_32_does_not(%x: tensor<8192xf32>, %y: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "2048*i0 + r0"} : (tensor<8192xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "sum"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 2048], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 64}, loops = [{axis = "r0", pieces = [{start = 0, stop = 2048, tail = "none"}]}]}} : () -> ()
  return
}

// -----

// CHECK-LABEL: @nor_does_a_maximum
// CHECK: {axes = ["r0"], kind = "max"}
func.func @nor_does_a_maximum(%x: tensor<16384xf32>, %y: tensor<4xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.nest"() ({
    %a = "kernel.load"(%x) {at = "4096*i0 + r0"} : (tensor<16384xf32>) -> f32
    %s = "kernel.reduce"(%a) {axes = ["r0"], kind = "max"} : (f32) -> f32
    "kernel.store"(%y, %s) {at = "i0"} : (tensor<4xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 4096], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 64}, loops = [{axis = "r0", pieces = [{start = 0, stop = 4096, tail = "none"}]}]}} : () -> ()
  return
}
