"""Recording a timeline, and reading one back. Internal: `NPURT_TRACE` turns recording on."""
