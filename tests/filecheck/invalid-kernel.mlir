// RUN: fxmlir-opt %s --split-input-file --verify-diagnostics

func.func @nest_extents() {
  // expected-error @+1 {{needs an extent for each axis}}
  "kernel.nest"() ({^body:}) {axes = ["i0"], extents = [], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

func.func @nest_parallel() {
  // expected-error @+1 {{has more parallel axes than axes}}
  "kernel.nest"() ({^body:}) {axes = ["i0"], extents = [4], parallel = 2, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

func.func @nest_style() {
  // expected-error @+1 {{needs a style among}}
  "kernel.nest"() ({^body:}) {axes = ["i0"], extents = [4], parallel = 1, phase = 0, style = "spiral"} : () -> ()
  return
}

// -----

func.func @nest_phase() {
  // expected-error @+1 {{needs a phase of 0 or more}}
  "kernel.nest"() ({^body:}) {axes = ["i0"], extents = [4], parallel = 1, phase = -1, style = "flat"} : () -> ()
  return
}

// -----

func.func @load_address(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{needs the attribute 'at'}}
  %y = "kernel.load"(%x) : (tensor<4x3xf32>) -> f32
  return
}

// -----

func.func @reduce_kind(%s: f32) {
  // expected-error @+1 {{needs a kind among}}
  %y = "kernel.reduce"(%s) {axes = ["r0"], kind = "mean"} : (f32) -> f32
  return
}

// -----

func.func @reduce_axes(%s: f32) {
  // expected-error @+1 {{needs an axis}}
  %y = "kernel.reduce"(%s) {axes = [], kind = "sum"} : (f32) -> f32
  return
}

// -----

func.func @reduce_type(%s: f32) {
  // expected-error @+1 {{must keep its operand's type}}
  %y = "kernel.reduce"(%s) {axes = ["r0"], kind = "sum"} : (f32) -> f64
  return
}

// -----

func.func @check_error(%k: i1) {
  // expected-error @+1 {{needs an error among}}
  "kernel.check"(%k) {error = "overflow"} : (i1) -> ()
  return
}

// -----

func.func @when() {
  // expected-error @+1 {{needs a condition}}
  %y = "kernel.when"() : () -> i1
  return
}

// -----

func.func @axis_name() {
  // expected-error @+1 {{needs axes with names like i0}}
  "kernel.nest"() ({^body:}) {axes = ["f()"], extents = [4], parallel = 1, phase = 0, style = "flat"} : () -> ()
  return
}

// -----

func.func @load_symbol(%x: tensor<4x8xf32>) {
  "kernel.nest"() ({
    // expected-error @+1 {{names 'nosuch', which is no axis, size or operand in scope}}
    %y = "kernel.load"(%x) {at = "3*i0 + nosuch"} : (tensor<4x8xf32>) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @condition_symbol(%x: tensor<4x8xf32>) {
  "kernel.nest"() ({
    // expected-error @+1 {{names 'n', which is no axis, size or operand in scope}}
    %y = "kernel.load"(%x) {at = "i0", when = ["n - i0"]} : (tensor<4x8xf32>) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @when_symbol(%x: tensor<4x8xf32>) {
  "kernel.nest"() ({
    // expected-error @+1 {{names 'r1', which is no axis, size or operand in scope}}
    %y = "kernel.when"() {when = ["r1"]} : () -> i1
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @missing_index_operand(%x: tensor<4x8xf32>) {
  "kernel.nest"() ({
    // expected-error @+1 {{names 'g0', which is no axis, size or operand in scope}}
    %y = "kernel.load"(%x) {at = "g0"} : (tensor<4x8xf32>) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @store_symbol(%x: tensor<4x8xf32>, %s: f32) {
  "kernel.nest"() ({
    // expected-error @+1 {{names 'i1', which is no axis, size or operand in scope}}
    "kernel.store"(%x, %s) {at = "i1"} : (tensor<4x8xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @operand_hides_axis(%i: i64) {
  "kernel.nest"() ({
    // expected-error @+1 {{has an operand that hides g0}}
    %y = "kernel.index"(%i) {at = "g0"} : (i64) -> i64
  }) {axes = ["i0", "g0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @load_outside(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{must be in a kernel.nest}}
  %y = "kernel.load"(%x) {at = "0"} : (tensor<4x8xf32>) -> f32
  return
}

// -----

func.func @prefetch(%x: tensor<4x8xf32>) {
  "kernel.nest"() ({
    // expected-error @+1 {{cannot prefetch behind itself}}
    %y = "kernel.load"(%x) {at = "i0", prefetch = -64} : (tensor<4x8xf32>) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @size_named_as_an_axis() attributes {fx.kernel = {numerics = "eager", symbols = {r0 = {min = 0}}}} {
  // expected-error @+1 {{has an axis r0, which is also the name of a size}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @size_named_as_a_tile_dimension() attributes {fx.kernel = {numerics = "eager", symbols = {z = {min = 0}}}} {
  // expected-error @+1 {{has an axis z, which is also the name of a size}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", tile = {grid = [{axes = ["i0"], block = 1, name = "z"}], inner = [{axes = ["r0"], block = 8, name = "r0"}], vector = 4, warps = 4}} : () -> ()
  return
}

// -----

func.func @axis_twice() {
  // expected-error @+1 {{names an axis twice}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "i0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @extent_symbol() {
  // expected-error @+1 {{names 'n', which is no axis, size or operand in scope}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = ["n", 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @parallel_extent_of_an_inner_axis() {
  // expected-error @+1 {{names 'r0', which is no axis, size or operand in scope}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = ["r0", 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @unknown_op(%x: tensor<4x8xf32>, %s: f32) {
  // expected-error @+1 {{'math.ctlz' has no row in the table of op traits}}
  "kernel.nest"() ({
    %i = arith.constant 1 : i32
    %y = math.ctlz %i : i32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @primitive_in_nest(%x: tensor<4x8xf32>, %s: f32) {
  // expected-error @+1 {{cannot hold 'fx.read'}}
  "kernel.nest"() ({
    %y = "fx.read"(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @reduce_parallel_axis(%s: f32) {
  "kernel.nest"() ({
    // expected-error @+1 {{names 'i0', which is not an inner axis of its nest}}
    %y = "kernel.reduce"(%s) {axes = ["i0"], kind = "sum"} : (f32) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @cascade_kind(%s: f32) {
  "kernel.nest"() ({
    // expected-error @+1 {{can cascade only a sum of float32}}
    %y = "kernel.reduce"(%s) {axes = ["r0"], kind = "max", cascade_every = 32} : (f32) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @cascade_run(%s: f32) {
  "kernel.nest"() ({
    // expected-error @+1 {{needs to cascade after a power of two of terms}}
    %y = "kernel.reduce"(%s) {axes = ["r0"], kind = "sum", cascade_every = 3} : (f32) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

func.func @lanes_axis() {
  // expected-error @+1 {{has lanes along 'r1', which is not one of its axes}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r1 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = 8, tail = "none"}]}]}} : () -> ()
  return
}

// -----

func.func @lanes_count() {
  // expected-error @+1 {{needs a power of two of lanes}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 3}, loops = [{axis = "r0", pieces = [{start = 0, stop = 8, tail = "none"}]}]}} : () -> ()
  return
}

// -----

func.func @lanes_missing() {
  // expected-error @+1 {{needs the number of lanes along 'r0'}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {i0 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = 8, tail = "none"}]}]}} : () -> ()
  return
}

// -----

func.func @strip_missing() {
  // expected-error @+1 {{needs a strip along its last parallel axis}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "columns", vectors = {lanes = {r0 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = 8, tail = "none"}]}]}} : () -> ()
  return
}

// -----

func.func @strip_length() {
  // expected-error @+1 {{needs strips of whole vectors}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "columns", vectors = {lanes = {r0 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = 8, tail = "none"}]}], strip = 6}} : () -> ()
  return
}

// -----

func.func @pieces() {
  // expected-error @+1 {{needs pieces that cover r0 once, in order}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = 4, tail = "none"}]}]}} : () -> ()
  return
}

// -----

func.func @piece_symbol() {
  // expected-error @+1 {{names 'n', which is no axis, size or operand in scope}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = "n", tail = "masked"}, {start = "n", stop = 8, tail = "masked"}]}]}} : () -> ()
  return
}

// -----

func.func @tail() {
  // expected-error @+1 {{needs tails among}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = 8, tail = "dropped"}]}]}} : () -> ()
  return
}

// -----

func.func @paired_mask() {
  // expected-error @+1 {{cannot pair the lanes of a masked tail}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", vectors = {lanes = {r0 = 4}, loops = [{axis = "r0", pieces = [{start = 0, stop = 8, tail = "masked"}]}], paired = true}} : () -> ()
  return
}

// -----

func.func @tile_axis() {
  // expected-error @+1 {{has a tile over an axis that it lacks}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", tile = {grid = [{axes = ["i1"], block = 1, name = "x"}], inner = [{axes = ["r0"], block = 8, name = "r0"}], vector = 4, warps = 4}} : () -> ()
  return
}

// -----

func.func @tile_cover() {
  // expected-error @+1 {{needs a tile that covers each axis once, in order}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", tile = {grid = [{axes = ["i0"], block = 1, name = "x"}], inner = [], vector = 4, warps = 4}} : () -> ()
  return
}

// -----

func.func @tile_name() {
  // expected-error @+1 {{needs a tile with names like x}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", tile = {grid = [{axes = ["i0"], block = 1, name = "f()"}], inner = [{axes = ["r0"], block = 8, name = "r0"}], vector = 4, warps = 4}} : () -> ()
  return
}

// -----

func.func @tile_block() {
  // expected-error @+1 {{needs a tile made of powers of two}}
  "kernel.nest"() ({^body:}) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows", tile = {grid = [{axes = ["i0"], block = 3, name = "x"}], inner = [{axes = ["r0"], block = 8, name = "r0"}], vector = 4, warps = 4}} : () -> ()
  return
}

// -----

// expected-error @+1 {{needs a 'kernel.target' among}}
func.func @processor(%x: tensor<4x8xf32>, %s: f32) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.target = "abacus", kernel.roles = ["in", "value"]} {
  return
}

// -----

// expected-error @+1 {{needs a role for each argument}}
func.func @role_count(%x: tensor<4x8xf32>, %s: f32) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.target = "cpu", kernel.roles = ["in"]} {
  return
}

// -----

// expected-error @+1 {{needs roles among}}
func.func @role_name(%x: tensor<4x8xf32>, %s: f32) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.target = "cpu", kernel.roles = ["in", "f()"]} {
  return
}

// -----

// expected-error @+1 {{stores to an input}}
func.func @stored_input(%x: tensor<4x8xf32>, %s: f32) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.target = "cpu", kernel.roles = ["in", "value"]} {
  "kernel.nest"() ({
    "kernel.store"(%x, %s) {at = "i0"} : (tensor<4x8xf32>, f32) -> ()
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "rows"} : () -> ()
  return
}

// -----

// expected-error @+1 {{names 'n', which is no axis, size or operand in scope}}
func.func @required_symbol(%x: tensor<4x8xf32>, %s: f32) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.target = "cpu", kernel.roles = ["in", "value"], kernel.requires = [["n - 1"]]} {
  return
}

// -----

// expected-error @+1 {{names 'n', which is no axis, size or operand in scope}}
func.func @suited_symbol(%x: tensor<4x8xf32>, %s: f32) attributes {fx.kernel = {numerics = "eager", symbols = {}}, kernel.target = "cpu", kernel.roles = ["in", "value"], kernel.tuned_for = ["3 - n"]} {
  return
}

// -----

func.func @attribute_type() {
  // expected-error @+1 {{has 'one' where it needs an integer}}
  "kernel.nest"() ({^body:}) {axes = ["i0"], extents = [4], parallel = "one", phase = 0, style = "flat"} : () -> ()
  return
}

// -----

func.func @unrolled_axis() {
  // expected-error @+1 {{can unroll only its axes of fixed extent}}
  "kernel.nest"() ({^body:}) {axes = ["i0"], extents = [4], parallel = 1, phase = 0, style = "flat", unroll = ["i1"]} : () -> ()
  return
}

// -----

func.func @sum_exp_across_columns(%s: f32) {
  "kernel.nest"() ({
    // expected-error @+1 {{can take that kind only along rows of float32}}
    %y = "kernel.reduce"(%s) {axes = ["r0"], kind = "sum_exp"} : (f32) -> f32
  }) {axes = ["i0", "r0"], extents = [4, 8], parallel = 1, phase = 0, style = "columns"} : () -> ()
  return
}
