"""Host tools: the pipeline that runs each call, and the places that tools come from.

`define` makes tools from Python functions, `mcp` fetches them from MCP servers, and `search` hides
a large set of them behind a few control tools. Each of these is imported only if it is used.
"""
