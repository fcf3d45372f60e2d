// The bfp16 array's parts, with the structure of templates/engine/{tile,formats,transposer}.hpp.
// Registers stand where _fpga/shape.py counts a stage.

// Tree<Pair, ...>: a balanced tree over N products, with a register after each adder. A product's
// own registers are inside its DSP.
module tree #(parameter N = 32) (
    input clk, input [16*N-1:0] a, b, output signed [30+$clog2(N):0] sum);
  if (N == 1) begin
    assign sum = $signed(a) * $signed(b);
  end else begin
    wire signed [29+$clog2(N):0] left, right;
    reg signed [30+$clog2(N):0] total;
    tree #(N/2) low (clk, a[0 +: 8*N], b[0 +: 8*N], left);
    tree #(N/2) high (clk, a[8*N +: 8*N], b[8*N +: 8*N], right);
    always @(posedge clk) total <= left + right;
    assign sum = total;
  end
endmodule

// One block of a column of Tile: L shadow and present cells, their exponent, and their dot product.
// The row and column selects are decoded once for the whole tile.
module block #(parameter L = 32) (
    input clk, clear, swap, column_selected, end_to_end,
    input [L-1:0] row_selected, input [16*L-1:0] bus, a,
    input [7:0] row_exponent, first_exponent, own_exponent,
    output signed [30+$clog2(L):0] sum, output reg [7:0] exponent);
  reg [16*L-1:0] shadow, present;
  reg [7:0] shadow_exponent;
  integer p;
  always @(posedge clk) begin
    for (p = 0; p < L; p = p + 1)
      if (clear) shadow[16*p +: 16] <= 0;
      else if (row_selected[p]) shadow[16*p +: 16] <= bus[16*p +: 16];
      else if (column_selected) shadow[16*p +: 16] <= bus[16*p +: 16];
    if (clear) shadow_exponent <= 0;
    else if (row_selected[0]) shadow_exponent <= row_exponent;
    else if (column_selected) shadow_exponent <= end_to_end ? own_exponent : first_exponent;
    if (clear) {present, exponent} <= 0;
    else if (swap) {present, exponent} <= {shadow, shadow_exponent};
  end
  tree #(L) products (clk, a, present, sum);
endmodule

// Bfp16::to_float. The converter in its middle stands for AMD's, which no report shows.
module to_float (input clk, input [36:0] exact, input [7:0] a_exponent, b_exponent,
                 output reg [31:0] result);
  reg [31:0] size, by_8, by_2, by_1;
  reg [1:0] shift_8;
  reg [3:0] shift_2;
  reg [4:0] shift_1, sign, long;
  reg [30:0] rounded;
  reg signed [9:0] power;
  wire fits = exact[36:32] == {5{exact[31]}};
  wire [31:0] whole = fits ? exact[31:0] : exact[36:5] | (exact[4:0] != 0);
  wire [1:0] skip_8 = size[31:24] ? 0 : size[23:16] ? 1 : size[15:8] ? 2 : 3;
  wire [1:0] skip_2 = by_8[31:30] ? 0 : by_8[29:28] ? 1 : by_8[27:26] ? 2 : 3;
  wire [7:0] own = by_1[31] ? 8'd158 - shift_1 : 8'd0;
  wire signed [10:0] exponent = $signed({1'b0, rounded[30:23]}) + power;
  always @(posedge clk) begin
    {sign, long} <= {sign[3:0], whole[31], long[3:0], !fits};
    size <= (whole ^ {32{whole[31]}}) + whole[31];
    {by_8, shift_8} <= {size << {skip_8, 3'b0}, skip_8};
    {by_2, shift_2} <= {by_8 << {skip_2, 1'b0}, shift_8, skip_2};
    {by_1, shift_1} <= {by_2 << !by_2[31], shift_2, !by_2[31]};
    rounded <= {own, by_1[30:8]} + (by_1[7] & (by_1[8] | (|by_1[6:0])));
    power <= a_exponent + b_exponent - (long[3] ? 10'd277 : 10'd282);
    if (rounded[30:23] == 0 || exponent <= 0) result <= 0;
    else if (exponent >= 255) result <= {sign[4], 8'hff, 23'b0};
    else result <= {sign[4], exponent[7:0], rounded[22:0]};
  end
endmodule

// Bfp16::quantise, with this lane's node of LargestExponent, and the wait for that tree.
module quantiser (input clk, input [31:0] value, input [7:0] left, right, shared,
                  output reg [7:0] largest, output reg [15:0] mantissa);
  reg [31:0] waiting[0:4];
  reg [15:0] significand, halves;
  reg [14:0] magnitude;
  reg [4:0] shift;
  reg [2:0] sign;
  wire [31:0] late = waiting[4];
  wire [7:0] below = shared - late[30:23];
  wire [16:0] nearest = halves + 17'd1;
  integer i;
  always @(posedge clk) begin
    largest <= left > right ? left : right;
    waiting[0] <= value;
    for (i = 1; i < 5; i = i + 1) waiting[i] <= waiting[i-1];
    sign <= {sign, late[31]};
    significand <= late[30:23] == 0 ? 0 : {1'b1, late[22:8]};
    shift <= below > 16 ? 16 : below;
    halves <= significand >> shift;
    magnitude <= nearest[16] ? 15'h7fff : nearest[15:1];
    mantissa <= sign[2] ? -{1'b0, magnitude} : {1'b0, magnitude};
  end
endmodule

// Two stages of Rotator, for one bit of each of N lanes.
module rotator #(parameter N = 32) (input clk, input [1:0] by, input [N-1:0] row,
                                    output reg [N-1:0] rotated);
  wire [N-1:0] once = by[0] ? {row[N-2:0], row[N-1]} : row;
  always @(posedge clk) rotated <= by[1] ? {once[N-3:0], once[N-1:N-2]} : once;
endmodule

// One of Transposer's memories, with its read address and the mask for rows that never entered.
module transposer_bank #(parameter P = 32, BANK = 5) (
    input clk, enters, filling, input [$clog2(P)-1:0] step, input [$clog2(P):0] rows,
    input [31:0] value, output reg [31:0] column);
  (* ram_style = "distributed" *) reg [31:0] cells[0:2*P-1];
  wire [$clog2(P)-1:0] r = BANK - step;
  always @(posedge clk) begin
    if (enters) cells[{step, filling}] <= value;
    column <= r < rows ? cells[{r, !filling}] : 0;
  end
endmodule
