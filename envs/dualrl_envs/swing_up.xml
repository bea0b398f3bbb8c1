<mujoco model="cart and pole">
  <option timestep="0.02" integrator="RK4">
    <flag contact="disable"/>
  </option>
  <worldbody>
    <geom name="rail" type="capsule" fromto="-2.15 0 0 2.15 0 0" size="0.015"/>
    <body name="cart">
      <!-- Soft end stops: a hard one would make the dynamics jump. -->
      <joint name="slider" type="slide" axis="1 0 0" range="-2 2" damping="0.5" solreflimit="0.08 1"/>
      <geom name="cart" type="box" size="0.15 0.1 0.07" mass="1"/>
      <body name="pole">
        <!-- The angle is 0 with the pole upright. -->
        <joint name="hinge" type="hinge" axis="0 1 0" damping="0.005"/>
        <geom name="pole" type="capsule" fromto="0 0 0 0 0 0.8" size="0.025" mass="0.2"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="push" joint="slider" gear="12" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
