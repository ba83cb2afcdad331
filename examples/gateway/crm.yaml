openapi: 3.1.0
info: {title: CRM, version: "1"}
paths:
  /customers/{id}:
    parameters:
      - {name: id, in: path, required: true, schema: {type: integer}}
    get:
      operationId: get_customer
      summary: Get a customer's name and address.
      responses:
        "200": {description: The customer}
    delete:
      operationId: delete_customer
      summary: Delete a customer.
      responses:
        "204": {description: It is deleted}
