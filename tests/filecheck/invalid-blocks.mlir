// RUN: fxmlir-opt %s --split-input-file --verify-diagnostics

func.func @extent(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  // expected-error @+1 {{may exceed its size}}
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [7, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @sizes(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  // expected-error @+1 {{needs an extent and a size for each block axis}}
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16], phase = 0} : () -> ()
  return
}

// -----

func.func @names(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  // expected-error @+1 {{gives one name to two axes}}
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "m", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @text(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  // expected-error @+1 {{needs axes with names like i0}}
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k; import os"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @scope(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    // expected-error @+1 {{no axis, size or operand in scope}}
    %a = "kernel.load"(%x) {at = "j"} : (tensor<4096xf32>) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @stage(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{not a block axis of its grid}}
    %b = "kernel.stage"(%a) {axes = ["j"]} : (f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @order(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{which is not in scope}}
    %b = "kernel.stage"(%a) {axes = ["k", "n"]} : (f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, "min(8, n + 1)"], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @kind(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{needs the kind 'sum' or 'max'}}
    %b = "kernel.block_reduce"(%a) {axes = ["k"], kind = "prod"} : (f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @instruction(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{needs an instruction among}}
    %d = "kernel.dot"(%a, %a, %a) {rows = "m", columns = "n", depth = ["k"], instruction = "guess", lanes = 8, lane_axis = "n", tile = [6, 16]} : (f32, f32, f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @types(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{lacks its instruction's types}}
    %d = "kernel.dot"(%a, %a, %a) {rows = "m", columns = "n", depth = ["k"], instruction = "dot-bf16", lanes = 8, lane_axis = "n", tile = [6, 16]} : (f32, f32, f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @lanes(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{needs lanes along its columns or depth}}
    %d = "kernel.dot"(%a, %a, %a) {rows = "m", columns = "n", depth = ["k"], instruction = "fma-f32", lanes = 8, lane_axis = "m", tile = [6, 16]} : (f32, f32, f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @tile(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{needs a tile that divides the sizes of its block}}
    %d = "kernel.dot"(%a, %a, %a) {rows = "m", columns = "n", depth = ["k"], instruction = "fma-f32", lanes = 8, lane_axis = "n", tile = [4, 16]} : (f32, f32, f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @unrolled(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{cannot unroll}}
    %d = "kernel.dot"(%a, %a, %a) {rows = "m", columns = "n", depth = ["k"], instruction = "fma-f32", lanes = 8, lane_axis = "n", tile = [6, 16], unrolled = ["n"]} : (f32, f32, f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @end(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{must end in a kernel.yield}}
    %b = "kernel.for"(%a) ({
    ^bb0(%c: f32):
      %e = arith.negf %c : f32
    }) {axis = "j", extent = 2, carries = [["m"]]} : (f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @skip(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %c = arith.constant true
    // expected-error @+1 {{must be in a kernel.for}}
    "kernel.continue_if"(%c) : (i1) -> ()
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @flat_depth(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{can have a flat depth only on a GPU}}
    %d = "kernel.dot"(%a, %a, %a) {rows = "m", columns = "n", depth = ["k"], flat_depth = "k"} : (f32, f32, f32) -> f32
  }) {axes = [], extents = [], block_axes = ["m", "n", "k"], block_extents = [6, 16, 8], block_sizes = [6, 16, 8], phase = 0} : () -> ()
  return
}

// -----

func.func @stages(%x: tensor<4096xf32>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "gpu"} {
  // expected-error @+1 {{needs from 1 to 8 stages}}
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "0"} : (tensor<4096xf32>) -> f32
  }) {axes = [], extents = [], block_axes = ["m"], block_extents = [8], block_sizes = [8], phase = 0, stages = 0} : () -> ()
  return
}

// -----

func.func @bound_too_late(%x: tensor<4096xi16>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %zero = arith.constant 0 : i64
    // expected-error @+1 {{names 'c0', which is not in scope}}
    "kernel.for"() ({
      "kernel.yield"() : () -> ()
    }) {axis = "r0", extent = "c0", carries = []} : () -> ()
    "kernel.bind"(%zero) {name = "c0", most = 8} : (i64) -> ()
  }) {axes = [], extents = [], block_axes = ["m"], block_extents = [8], block_sizes = [8], phase = 0} : () -> ()
  return
}

// -----

func.func @table(%x: tensor<4096xi16>, %y: tensor<4096xf32>) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.roles = ["in", "out"], kernel.target = "cpu"} {
  "kernel.grid"() ({
    %a = "kernel.load"(%x) {at = "m"} : (tensor<4096xi16>) -> i16
    %table = "kernel.stage"(%a) {axes = ["m"]} : (i16) -> i16
    // expected-error @+1 {{needs a staged table of 16}}
    %found = "kernel.look_up"(%table, %a) : (i16, i16) -> i16
  }) {axes = [], extents = [], block_axes = ["m"], block_extents = [8], block_sizes = [8], phase = 0} : () -> ()
  return
}
