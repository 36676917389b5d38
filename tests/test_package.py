from tests.support import printed_by


def test_importing_and_making_an_env_load_no_heavy_library():
    code = """
    import sys, agentenv_gym, gymnasium
    gymnasium.make("AgentEnv/Shell-v0")
    print([name for name in ("ray", "torch", "boto3", "trl") if name in sys.modules])
    """
    assert printed_by(code) == "[]"


def test_a_missing_extra_is_named_with_its_install_command():
    code = """
    import sys, agentenv_gym
    sys.modules["trl"] = None
    try:
        import agentenv_gym.integrations.trl
    except ImportError as error:
        print(isinstance(error, agentenv_gym.AgentEnvError), error)
    """
    printed = printed_by(code)
    assert printed.startswith("True") and printed.endswith("pip install 'agentenv-gym[trl]'")
