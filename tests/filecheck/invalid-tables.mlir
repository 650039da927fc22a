// RUN: fxmlir-opt %s --split-input-file --verify-diagnostics

!row = tensor<?xf32, {sizes = ["t0"]}>
func.func @valid(%x: !row) -> !fx.object attributes {
    fx.call_type = (tensor<2x3xf32>, tensor<4xf32>) -> (!fx.object, !fx.object),
    fx.kernel = {numerics = "eager", symbols = {}}, fx.table = {rows = [[0], [1]], sizes = [6, 4]}} {
  %zero = "fx.constant"() {value = 0.0} : () -> !row
  %done = "fx.write"(%x, %zero) : (!row, !row) -> !fx.object
  return %done : !fx.object
}

// -----

!row = tensor<?xf32, {sizes = ["t0"]}>
// expected-error @+1 {{in a row of 5 elements}}
func.func @too_long(%x: !row) -> !fx.object attributes {
    fx.call_type = (tensor<2x3xf32>, tensor<4xf32>) -> (!fx.object, !fx.object),
    fx.kernel = {numerics = "eager", symbols = {}}, fx.table = {rows = [[0], [1]], sizes = [6, 5]}} {
  %zero = "fx.constant"() {value = 0.0} : () -> !row
  %done = "fx.write"(%x, %zero) : (!row, !row) -> !fx.object
  return %done : !fx.object
}

// -----

!row = tensor<?xf32, {sizes = ["t0"]}>
// expected-error @+1 {{in a row of 4 elements}}
func.func @gaps(%x: !row) -> !fx.object attributes {
    fx.call_type = (tensor<2x3xf32>, tensor<4xf32, {strides = [2]}>) -> (!fx.object, !fx.object),
    fx.kernel = {numerics = "eager", symbols = {}}, fx.table = {rows = [[0], [1]], sizes = [6, 4]}} {
  %zero = "fx.constant"() {value = 0.0} : () -> !row
  %done = "fx.write"(%x, %zero) : (!row, !row) -> !fx.object
  return %done : !fx.object
}

// -----

!row = tensor<?xf32, {sizes = ["t0"]}>
// expected-error @+1 {{in a row of 4 elements}}
func.func @other_dtype(%x: !row) -> !fx.object attributes {
    fx.call_type = (tensor<2x3xf32>, tensor<4xf16>) -> (!fx.object, !fx.object),
    fx.kernel = {numerics = "eager", symbols = {}}, fx.table = {rows = [[0], [1]], sizes = [6, 4]}} {
  %zero = "fx.constant"() {value = 0.0} : () -> !row
  %done = "fx.write"(%x, %zero) : (!row, !row) -> !fx.object
  return %done : !fx.object
}

// -----

!row = tensor<?xf32, {sizes = ["t0"]}>
// expected-error @+1 {{has no operand 2}}
func.func @no_operand(%x: !row) -> !fx.object attributes {
    fx.call_type = (tensor<2x3xf32>, tensor<4xf32>) -> (!fx.object, !fx.object),
    fx.kernel = {numerics = "eager", symbols = {}}, fx.table = {rows = [[0], [2]], sizes = [6, 4]}} {
  %zero = "fx.constant"() {value = 0.0} : () -> !row
  %done = "fx.write"(%x, %zero) : (!row, !row) -> !fx.object
  return %done : !fx.object
}

// -----

!row = tensor<?xf32, {sizes = ["t0"]}>
// expected-error @+1 {{needs a size for each row}}
func.func @no_size(%x: !row) -> !fx.object attributes {
    fx.call_type = (tensor<2x3xf32>, tensor<4xf32>) -> (!fx.object, !fx.object),
    fx.kernel = {numerics = "eager", symbols = {}}, fx.table = {rows = [[0], [1]], sizes = [6]}} {
  %zero = "fx.constant"() {value = 0.0} : () -> !row
  %done = "fx.write"(%x, %zero) : (!row, !row) -> !fx.object
  return %done : !fx.object
}

// -----

!row = tensor<?xf32, {sizes = ["t0"]}>
// expected-error @+1 {{needs the results of each row}}
func.func @no_result(%x: !row) -> !fx.object attributes {
    fx.call_type = (tensor<2x3xf32>, tensor<4xf32>) -> (!fx.object),
    fx.kernel = {numerics = "eager", symbols = {}}, fx.table = {rows = [[0], [1]], sizes = [6, 4]}} {
  %zero = "fx.constant"() {value = 0.0} : () -> !row
  %done = "fx.write"(%x, %zero) : (!row, !row) -> !fx.object
  return %done : !fx.object
}

// -----

func.func @no_row_function(%x: tensor<4xf32>) {
  // expected-error @+1 {{which is no row function of this module}}
  %done = "graph.for_each"(%x) {callee = @no_row_function, nodes = [[]], rows = [[0]], sizes = [4]} : (tensor<4xf32>) -> !fx.object
  return
}

// -----

// expected-error @+1 {{cannot call a size 't0'}}
func.func @outside_a_row(%x: tensor<?xf32, {sizes = ["t0"]}>) {
  return
}
