// A slide's embedded tiles. One rule says which tile a point belongs to, for the overlays and for clicks alike:
// of the tiles that cover it, the one whose centre is nearest.

export class Tiles {
  /** `corners` holds x, y, x, y... in level-0 pixels. */
  constructor(corners, [width, height]) {
    Object.assign(this, { corners, width, height, count: corners.length / 2 });
  }

  corner(row) {
    return [this.corners[2 * row], this.corners[2 * row + 1]];
  }

  /** The row of the tile at a point, or -1. */
  at(x, y) {
    return this.owners([x - 0.5, y - 0.5], [1, 1], 1)[0];
  }

  /** The same for the centre of each pixel of a square picture, whose pixels are `step` level-0 pixels apart. */
  owners([left, top], [stepX, stepY], side) {
    const owners = new Int32Array(side * side).fill(-1);
    const nearest = new Float64Array(side * side).fill(Infinity);
    const { corners, count } = this;
    const width = this.width / stepX;
    const height = this.height / stepY;
    for (let row = 0; row < count; row++) {
      const x = (corners[2 * row] - left) / stepX - 0.5;
      const y = (corners[2 * row + 1] - top) / stepY - 0.5;
      if (x >= side || y >= side || x + width <= 0 || y + height <= 0) continue;
      const right = Math.min(x + width, side);
      const bottom = Math.min(y + height, side);
      for (let j = Math.max(Math.ceil(y), 0); j < bottom; j++) {
        const down = ((j - y) / height - 0.5) ** 2;
        for (let i = Math.max(Math.ceil(x), 0); i < right; i++) {
          const distance = down + ((i - x) / width - 0.5) ** 2;
          if (distance < nearest[j * side + i]) {
            nearest[j * side + i] = distance;
            owners[j * side + i] = row;
          }
        }
      }
    }
    return owners;
  }
}
