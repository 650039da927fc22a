// RUN: fxmlir-opt %s --split-input-file --verify-diagnostics

func.func @other_shape(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{'fx.exp' op cannot make float32[4, 5] of float32[4, 3]}}
  %y = "fx.exp"(%x) : (tensor<4x3xf32>) -> tensor<4x5xf32>
  return
}

// -----

func.func @narrow_arithmetic(%h: tensor<4xf16>) {
  // expected-error @+1 {{is not defined on float16}}
  %y = "fx.exp"(%h) : (tensor<4xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @unsupported_dtype(%c: tensor<4x!fx.dtype<"complex64">>) {
  // expected-error @+1 {{cannot compute on complex64}}
  %y = "fx.cast"(%c) : (tensor<4x!fx.dtype<"complex64">>) -> tensor<4x!fx.dtype<"complex64">>
  return
}

// -----

func.func @not_a_tensor(%s: f32) {
  // expected-error @+1 {{needs a tensor, not f32}}
  %y = "fx.neg"(%s) : (f32) -> f32
  return
}

// -----

func.func @constant_kind() {
  // expected-error @+1 {{needs a value of kind float}}
  %y = "fx.constant"() {value = 1} : () -> tensor<4x3xf32>
  return
}

// -----

func.func @iota_expression() {
  // expected-error @+1 {{'d0 ** 2' is not an integer expression}}
  %y = "fx.iota"() {value = "d0 ** 2"} : () -> tensor<4xi64>
  return
}

// -----

func.func @iota_dtype() {
  // expected-error @+1 {{yields int64}}
  %y = "fx.iota"() {value = "d0"} : () -> tensor<4xi32>
  return
}

// -----

func.func @bitcast_width(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{cannot reinterpret float32 as int64}}
  %y = "fx.bitcast"(%x) : (tensor<4x3xf32>) -> tensor<4x3xi64>
  return
}

// -----

func.func @select_condition(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{cannot make bool[4, 3] of float32[4, 3]}}
  %y = "fx.select"(%x, %x, %x) : (tensor<4x3xf32>, tensor<4x3xf32>, tensor<4x3xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @check_error(%x: tensor<4x3xf32>, %b: tensor<4x3xi1>) {
  // expected-error @+1 {{needs an error among}}
  %y = "fx.check"(%x, %b) {error = "overflow"} : (tensor<4x3xf32>, tensor<4x3xi1>) -> tensor<4x3xf32>
  return
}

// -----

func.func @reshape_count(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{cannot make float32[13] of float32[4, 3]}}
  %y = "fx.reshape"(%x) : (tensor<4x3xf32>) -> tensor<13xf32>
  return
}

// -----

func.func @permute_twice(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{cannot permute float32[4, 3] by [0, 0]}}
  %y = "fx.permute"(%x) {dims = [0, 0]} : (tensor<4x3xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @broadcast(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{cannot broadcast float32[4, 3] to float32[4, 5]}}
  %y = "fx.broadcast"(%x) : (tensor<4x3xf32>) -> tensor<4x5xf32>
  return
}

// -----

func.func @slice_past_the_end(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{reaches element 3 of dimension 1}}
  %y = "fx.slice"(%x) {dim = 1, start = 2, step = 1} : (tensor<4x3xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @concat_size(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{cannot make float32[7, 3] of float32[8, 3]}}
  %y = "fx.concat"(%x, %x) {dim = 0} : (tensor<4x3xf32>, tensor<4x3xf32>) -> tensor<7x3xf32>
  return
}

// -----

func.func @gather_indices(%x: tensor<4x3xf32>, %i: tensor<2xi32>) {
  // expected-error @+1 {{needs int64 indices}}
  %y = "fx.gather"(%x, %i) {dim = 0} : (tensor<4x3xf32>, tensor<2xi32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @missing_attribute(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{needs the attribute 'kind'}}
  %y = "fx.reduce"(%x) {dims = [1]} : (tensor<4x3xf32>) -> tensor<4x1xf32>
  return
}

// -----

func.func @reduce_kind(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{needs a kind among}}
  %y = "fx.reduce"(%x) {dims = [1], kind = "mean"} : (tensor<4x3xf32>) -> tensor<4x1xf32>
  return
}

// -----

func.func @reduce_dimension(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{has no dimension 2}}
  %y = "fx.reduce"(%x) {dims = [2], kind = "sum"} : (tensor<4x3xf32>) -> tensor<4x1xf32>
  return
}

// -----

func.func @reduce_narrow(%h: tensor<4xf16>) {
  // expected-error @+1 {{is not defined on float16}}
  %y = "fx.reduce"(%h) {dims = [0], kind = "sum"} : (tensor<4xf16>) -> tensor<1xf16>
  return
}

// -----

func.func @layout_with_gaps(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{needs a dense layout}}
  %y = "fx.materialize"(%x) : (tensor<4x3xf32>) -> tensor<4x3xf32, {strides = [8, 1]}>
  return
}

// -----

func.func @write_shape(%x: tensor<4x3xf32>, %h: tensor<4xf16>) {
  // expected-error @+1 {{cannot make float32[4, 3] of float16[4]}}
  %y = "fx.write"(%x, %h) : (tensor<4x3xf32>, tensor<4xf16>) -> !fx.object
  return
}

// -----

func.func @after_type(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{must keep the type of its first operand}}
  %y = "fx.after"(%x, %x) : (tensor<4x3xf32>, tensor<4x3xf32>) -> tensor<4xf16>
  return
}

// -----

func.func @size_type() {
  // expected-error @+1 {{yields !fx.int}}
  %y = "fx.size"() : () -> tensor<4x3xf32>
  return
}

// -----

func.func @unnamed_size(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{needs an entry in `sizes` for each `?`}}
  %y = "fx.cast"(%x) : (tensor<4x3xf32>) -> tensor<?x3xf32>
  return
}

// -----

func.func @too_few_strides(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{needs one stride for each dimension}}
  %y = "fx.cast"(%x) : (tensor<4x3xf32>) -> tensor<4x3xf32, {strides = [1]}>
  return
}

// -----

func.func @unknown_op(%x: tensor<4x3xf32>) {
  // expected-error @+1 {{unregistered operation 'fx.nonsense'}}
  %y = "fx.nonsense"(%x) : (tensor<4x3xf32>) -> tensor<4x3xf32>
  return
}
