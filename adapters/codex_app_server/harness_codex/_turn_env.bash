# Bash reads this before each of the agent's commands in a turn that has `env`. See _turn_env.py.
unset BASH_ENV HARNESS_HOST_SCRIPT
for harness_host_name in ${!HARNESS_HOST_ENV_@}; do
    export "${harness_host_name#HARNESS_HOST_ENV_}=${!harness_host_name}"
    unset "$harness_host_name"
done
unset harness_host_name
