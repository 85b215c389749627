def test_line_mode_tells_of_the_lanes_at_the_stop_and_not_at_each_step(programs):
    programs.write("""
        def count(x):
            jax.debug.breakpoint()
            x = x + 1
            x = x + 1
            return x
        jax.jit(jax.vmap(count))(jnp.arange(3))
    """)
    said = programs.jaxtui("run", "--step", "program.py", typed=["n", "n", "c"]).stdout
    assert said.count("Stopped at") == 3 and said.count("All 3 lanes stop here") == 1
