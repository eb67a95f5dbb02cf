"""Time `joint_attention` and `JointFusion` beside other exact ways to compute the same function."""
