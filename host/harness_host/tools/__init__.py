"""Host tools: defining them, and the pipeline that runs them."""
