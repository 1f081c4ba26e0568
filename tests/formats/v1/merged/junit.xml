<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="amp_regress" tests="3" failures="1" errors="2" skipped="0" time="0.880">
  <testsuite name="amp_regress.report" tests="2" failures="0" errors="2" skipped="0">
    <properties>
      <property name="libc" value="glibc 2.36"/>
      <property name="libtorch" value="2.10.0"/>
      <property name="libtorch_build" value="09c7d3a3"/>
      <property name="libtorch_kernels" value="AVX2"/>
    </properties>
    <testcase classname="amp_regress.report" name="missing_shard 1">
      <error type="missing_shard" message="missing shard 2/2 of --filter small/emu_a100/fp16/none/dynamic">missing shard 2/2 of --filter small/emu_a100/fp16/none/dynamic</error>
    </testcase>
    <testcase classname="amp_regress.report" name="missing_device 2">
      <error type="missing_device" message="the required device cuda_h100 sent no results; there are results from emu_a100">the required device cuda_h100 sent no results; there are results from emu_a100</error>
    </testcase>
  </testsuite>
  <testsuite name="small" tests="1" failures="1" errors="0" skipped="0">
    <properties>
      <property name="libc" value="glibc 2.36"/>
      <property name="libtorch" value="2.10.0"/>
      <property name="libtorch_build" value="09c7d3a3"/>
      <property name="libtorch_kernels" value="AVX2"/>
    </properties>
    <testcase classname="small" name="small/emu_a100/fp16/none/dynamic">
      <failure type="regression" message="loss at step 6 is 1.371558, golden has 1.2468708; the gradient norm of 0 moved most, from 0.7287049 to 0.801738; steps 0-5 match exactly">  loss at step 6 is 1.371558, golden has 1.2468708; the gradient norm of 0 moved most, from 0.7287049 to 0.801738; steps 0-5 match exactly
  the environment is the same as the golden's
  look closer:  amp_regress explain small/emu_a100/fp16/none/dynamic
  if intended:  amp_regress accept --filter small/emu_a100/fp16/none/dynamic --emulate a100
</failure>
      <system-out>regression (emulated)
outcome: healthy
rerun: amp_regress --filter small/emu_a100/fp16/none/dynamic --emulate a100</system-out>
    </testcase>
  </testsuite>
</testsuites>
