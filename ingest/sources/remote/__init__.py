"""Models at URLs. The clients come with the extra `remote`, and each loads when it is first needed."""
