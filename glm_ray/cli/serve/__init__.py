"""`glm-ray serve`. The command itself only shows progress and takes signals. Two children do the work in turn:
`prepare` checks the plan and downloads, and `driver` runs the application on Ray.
"""
