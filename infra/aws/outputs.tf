output "store" {
  description = "FARFLUNG_STORE, and the chart's `store`."
  value       = "s3://${aws_s3_bucket.this.bucket}/${var.run}"
}

output "role_arns" {
  description = "The chart's `identity.awsRoleArn`: service for the home release, learner for the others."
  value       = { for name, role in aws_iam_role.this : name => role.arn }
}
