"""The arithmetic of the Hexagon steps, in the device's number formats, on one array the size of VTCM."""
