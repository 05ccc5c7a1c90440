# The shell reads this before each of the agent's commands. See _launch.py.
# Each agent sets one of these for its commands, so a script that starts the agent is left alone.
if [ -n "${CLAUDECODE-}${CODEX_THREAD_ID-}${GEMINI_CLI-}${OPENCODE_PID-}" ]; then
    unset BASH_ENV HARNESS_HOST_SCRIPT HARNESS_HOST_API_KEY
    if [ -n "${HARNESS_HOST_OWN_SCRIPT-}" ]; then . "$HARNESS_HOST_OWN_SCRIPT"; fi
    eval "${HARNESS_HOST_EXPORTS-}"
    unset HARNESS_HOST_OWN_SCRIPT HARNESS_HOST_EXPORTS
fi
