"""The settings that UCX reads only once, as its library loads."""


def load_variables(protocol: str) -> dict[str, str]:
    # UCX would take SIGHUP as a request for a debug log, and the process would outlive its terminal.
    variables = {"UCX_DEBUG_SIGNO": "0"}
    if protocol == "tls-ucx":
        # As it loads, that module lets every process of the account read this one. tls-ucx does without it.
        variables["UCX_MODULES"] = "^cma"
    return variables
