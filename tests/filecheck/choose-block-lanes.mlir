// RUN: fxmlir-opt %s --split-input-file --choose-block-lanes | FileCheck %s

// CHECK-LABEL: @heads_of_40_take_8_lanes
// CHECK: "kernel.store"{{.*}}lanes = 8
func.func @heads_of_40_take_8_lanes(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "80*m + n"} : (tensor<4096xf32>) -> f32
    "kernel.store"(%y, %a) {at = "240*(n // 40) + 40*m + n % 40"} : (tensor<4096xf32>, f32) -> ()
  }) {axes = [], extents = [], block_axes = ["m", "n"], block_extents = [6, 80], block_sizes = [6, 80], phase = 0, lanes = 16} : () -> ()
  return
}

// -----

// CHECK-LABEL: @plain_rows_take_all
// CHECK: "kernel.store"({{.*}}) {at = "80*m + n"} :
func.func @plain_rows_take_all(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "80*m + n"} : (tensor<4096xf32>) -> f32
    "kernel.store"(%y, %a) {at = "80*m + n"} : (tensor<4096xf32>, f32) -> ()
  }) {axes = [], extents = [], block_axes = ["m", "n"], block_extents = [6, 80], block_sizes = [6, 80], phase = 0, lanes = 16} : () -> ()
  return
}

// -----

// CHECK-LABEL: @the_halves_of_words_are_merged
// CHECK: "kernel.stage"{{.*}}merged = 2
func.func @the_halves_of_words_are_merged(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "64*m + 2*n + k"} : (tensor<4096xf32>) -> f32
    %b = "kernel.stage"(%a) {axes = ["m", "n", "k"]} : (f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 32, 2], block_sizes = [6, 32, 2], phase = 0, lanes = 16} : () -> ()
  return
}

// -----

// CHECK-LABEL: @pairs_that_lie_apart_are_not
// CHECK-NOT: merged
func.func @pairs_that_lie_apart_are_not(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "128*m + 4*n + k"} : (tensor<4096xf32>) -> f32
    %b = "kernel.stage"(%a) {axes = ["m", "n", "k"]} : (f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 32, 2], block_sizes = [6, 32, 2], phase = 0, lanes = 16} : () -> ()
  return
}

// -----

// CHECK-LABEL: @a_block_that_lies_the_other_way_round_is_transposed
// CHECK: "kernel.stage"{{.*}}merged = 2{{.*}}transposes = true
// CHECK: "kernel.stage"
// CHECK-NOT: transposes
func.func @a_block_that_lies_the_other_way_round_is_transposed(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "m + 64*n + 32*k"} : (tensor<4096xf32>) -> f32
    %b = "kernel.stage"(%a) {axes = ["m", "n", "k"]} : (f32) -> f32
    %c = "kernel.load"(%x) {at = "2*m + 64*n + 32*k"} : (tensor<4096xf32>) -> f32
    %d = "kernel.stage"(%c) {axes = ["m", "n", "k"]} : (f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 32, 2], block_sizes = [6, 32, 2], phase = 0, lanes = 16} : () -> ()
  return
}
